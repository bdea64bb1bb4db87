// A template may put a request's parts in any order, and does not say where. So a part is found by rendering the
// request with a stand-in for it: its tokens are those that change.
#include "cli/request_parts.h"

#include "base/error.h"
#include "cli/chat_request.h"
#include "engine/messages.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

namespace kvseq::cli {
namespace {

// No real text is likely to start or end with this character, the section sign.
constexpr const char *kStandIn = "\xc2\xa7";

Json with_stand_ins_in_message(Json message) {
    if (!field_or(message, "reasoning_content", "").get<std::string>().empty()) {
        message["reasoning_content"] = kStandIn;
    }
    const bool has_tool_calls = !field_or(message, "tool_calls", Json::array()).empty();
    const Json content = message.value("content", Json());
    if (!has_tool_calls || !(content.empty() || content == "")) {
        message["content"] = kStandIn;
    }
    if (has_tool_calls) {
        for (Json &call : message["tool_calls"]) {
            call["function"] = {{"name", kStandIn}, {"arguments", Json{{kStandIn, kStandIn}}}};
        }
    }
    return message;
}

Json with_stand_ins_in_tool(Json tool) {
    const Json parameters = {{"type", "object"},
                             {"properties", {{kStandIn, {{"type", "string"}, {"description", kStandIn}}}}},
                             {"required", Json::array({kStandIn})}};
    tool["function"].update({{"name", kStandIn}, {"description", kStandIn}, {"parameters", parameters}});
    return tool;
}

// One of the request's two lists.
struct PartList {
    const char *key;
    Json (*with_stand_ins)(Json);
};
constexpr PartList kMessageList{"messages", with_stand_ins_in_message};
constexpr PartList kToolList{"tools", with_stand_ins_in_tool};

struct FoundPart {
    const PartList *list = nullptr;
    size_t index = 0;
    size_t first = 0; // Its tokens are [first, last].
    size_t last = 0;  // This is the token after its text, where a stored prompt that has more of it would differ.
};

class PartSearch {
  public:
    PartSearch(const RequestRenderer &renderer, const Json &request, const Tokens &tokens, size_t position)
        : renderer_(renderer), request_(request), tokens_(tokens), position_(position),
          message_ends_(MessageEnds(renderer.tokenizer()).positions_in(tokens_)) {}

    std::optional<FoundPart> find_nearest() {
        locate(kMessageList, 0); // Some templates move the system prompt to a later message.
        bisect(kMessageList, 1);
        bisect(kToolList, 0);
        const auto is_nearer = [&](const FoundPart &a, const FoundPart &b) { return distance(a) < distance(b); };
        const auto nearest = std::min_element(found_.begin(), found_.end(), is_nearer);
        return nearest == found_.end() ? std::nullopt : std::optional(*nearest);
    }

  private:
    // Adds the part to `found_` and returns true, unless the template leaves it out or refuses its stand-in.
    bool locate(const PartList &list, size_t index) {
        Json changed = request_;
        changed[list.key][index] = list.with_stand_ins(changed[list.key][index]);
        Tokens other;
        try {
            other = renderer_.tokenizer().tokenize(renderer_.render(changed));
        } catch (const Error &) {
            return false;
        }
        if (other == tokens_) {
            return false;
        }
        const size_t first = common_prefix(tokens_, other);
        const auto last = std::mismatch(tokens_.rbegin(), tokens_.rend() - first, other.rbegin(), other.rend() - first);
        found_.push_back({&list, index, first, static_cast<size_t>(tokens_.rend() - last.first)});
        return true;
    }

    // Locates the list's parts on either side of the position, among those from index `low` on.
    void bisect(const PartList &list, size_t low) {
        size_t high = field_or(request_, list.key, Json::array()).size();
        while (low < high) {
            const size_t middle = low + (high - low) / 2;
            size_t index = middle;
            // The parts that a template leaves out tend to be many or none, so a few tries are enough.
            constexpr size_t kMaxTries = 3;
            const size_t limit = std::min(high, middle + kMaxTries);
            while (index < limit && !locate(list, index)) {
                ++index;
            }
            if (index < limit && found_.back().first <= position_) {
                low = index + 1;
            } else {
                high = middle;
            }
        }
    }

    // A part is nearer if no end of a message lies in between, then if fewer tokens do, and then if it is shorter.
    std::tuple<bool, size_t, size_t> distance(const FoundPart &part) const {
        const size_t nearest_token = std::clamp(position_, part.first, part.last);
        const auto [from, to] = std::minmax(position_, nearest_token);
        const auto next_end = std::upper_bound(message_ends_.begin(), message_ends_.end(), from);
        return {next_end != message_ends_.end() && *next_end <= to, to - from, part.last - part.first};
    }

    const RequestRenderer &renderer_;
    const Json &request_;
    const Tokens &tokens_;
    const size_t position_;
    const std::vector<size_t> message_ends_;
    std::vector<FoundPart> found_;
};

} // namespace

Json find_request_part(const RequestRenderer &renderer, const Json &request, const std::string &prompt,
                       size_t n_to_end) {
    const Tokens tokens = renderer.tokenizer().tokenize(prompt);
    const size_t position = tokens.size() - std::min(n_to_end, tokens.size());
    const std::optional<FoundPart> part = PartSearch(renderer, request, tokens, position).find_nearest();
    Json found = Json::object();
    if (!part) {
        return found;
    }
    const Json &value = request.at(part->list->key).at(part->index);
    if (part->list == &kToolList) {
        found["tool"] = {{"index", part->index}, {"name", value.at("function").at("name")}};
    } else {
        found["message"] = {{"index", part->index}, {"role", value.at("role")}};
    }
    if (position < part->first) {
        found["place"] = "before";
    } else {
        found["place"] = position > part->last ? "after" : "in";
    }
    return found;
}

} // namespace kvseq::cli
