#include "admin/list.h"

#include "cache/record_check.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr size_t kShortIdDigits = 12;
constexpr uint32_t kPreviewTokens = 12; // from each end of a prompt

// The start and the end of an entry's text, or null if that cannot be had.
Json preview(const store::Entry &entry, const Detokenizer *detokenizer, StoredTokens &stored) {
    if (!detokenizer) {
        return nullptr;
    }
    const uint32_t n_tokens = entry.last.end;
    const bool is_short = n_tokens <= 2 * kPreviewTokens;
    const Tokens start = stored.along(entry.path, 0, is_short ? n_tokens : kPreviewTokens);
    const Tokens end = is_short ? Tokens() : stored.along(entry.path, n_tokens - kPreviewTokens, n_tokens);
    if (start.size() + end.size() < std::min(n_tokens, 2 * kPreviewTokens)) {
        return nullptr;
    }
    return whole_characters(detokenizer->text(start)) + (is_short ? "" : " ... ") +
           whole_characters(detokenizer->text(end));
}

Json list_conversations(const store::Store &store, const store::Inventory &inventory) {
    Json conversations = Json::array();
    for (const store::Row &row : inventory.conversations) {
        if (const std::optional<store::Record> record = store.read(row.id, json_payload)) {
            const Json conversation = json_payload(*record);
            conversations.push_back({{"id", short_id(row.id)},
                                     {"name", conversation.at("name")},
                                     {"messages", conversation.at("messages").size()}});
        }
    }
    return conversations;
}

} // namespace

std::string short_id(const Digest &id) { return id.hex().substr(0, kShortIdDigits); }

double prefix_bits(double probability) { return std::max(0.0, -std::log2(probability)); }

Json EntryDescriber::describe(const store::Entry &entry) {
    std::vector<store::Link> chunks = entry.path;
    if (entry.last.kind == store::Kind::checkpoint) {
        chunks.pop_back();
    }
    const RootModels::Model &model = models.of(entry.root);
    const double probability = probabilities_.of(entry.root, chunks);
    const double decayed_visits = std::exp2(entry.last.heat - heat_of_one_visit_);
    return {{"id", short_id(entry.last.id)},
            {"model", model.name},
            {"tokens", entry.last.end},
            {"level", name_of(entry.last.level)},
            {"approximate", model.is_approximate()},
            {"bytes", entry.bytes},
            {"visits", std::round(100 * decayed_visits) / 100},
            {"probability", probability},
            {"prefix_bits", prefix_bits(probability)},
            {"last_used", std::llround(entry.last.last_used)},
            {"pinned", entry.last.pinned},
            {"text", preview(entry, model.detokenizer.get(), tokens)}};
}

Json list_entries(const store::Store &store, const Path &model_file) {
    const store::Inventory inventory = store::take_inventory(store);
    EntryDescriber describer(store, model_file);
    Json entries = Json::array();
    for (const store::Entry &entry : inventory.entries) {
        entries.push_back(describer.describe(entry));
    }
    return {{"entries", std::move(entries)}, {"conversations", list_conversations(store, inventory)}};
}

Json report_text(const store::Store &store, const Path &model_file, const store::Row &entry) {
    const store::Match path = store.path_to(entry.kind == store::Kind::chunk ? entry.id : entry.parent, entry.end);
    Digest root;
    store.query([&](store::Index &index) {
        if (!path.path.empty()) {
            root = index.find(path.path.front().id).value_or(store::Row()).parent;
        }
    });
    const Tokens tokens = store::tokens_of(store, path.path);
    if (!root || tokens.size() < entry.end) {
        fail(KVSEQ_ERR_ARGUMENT, short_id(entry.id), " is not a stored prompt");
    }
    const std::shared_ptr<const Detokenizer> detokenizer = RootModels(store, model_file).of(root).detokenizer;
    return {{"text", detokenizer ? Json(detokenizer->text(tokens)) : Json()}};
}

} // namespace kvseq
