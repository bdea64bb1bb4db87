#include "admin/change.h"

#include "engine/messages.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <unordered_map>

namespace kvseq {
namespace {

// Fewer tokens than this may match by chance, or be a template's markup.
constexpr size_t kMinRunTokens = 32;
// A place keeps changing if the prompt and this many stored ones all differ there.
constexpr size_t kMinStoredVersions = 2;

// Tokens that the prompt and a stored prompt both have.
struct SharedRun {
    size_t in_prompt = 0;
    size_t in_stored = 0; // counted from the fork
    size_t length = 0;
};

// How a stored prompt compares with the prompt, after their fork.
struct Comparison {
    const NearbyPrompt *stored = nullptr;
    std::vector<SharedRun> runs; // in the prompt's order
    size_t n_shared = 0;
};

// Finds the runs that stored prompts share with one prompt.
class RunFinder {
  public:
    RunFinder(const Tokens &prompt, size_t first) : prompt_(prompt) {
        constexpr size_t kMaxPlaces = 32; // which bounds the time that repetitive text takes
        for (size_t at = first; at + kMinRunTokens <= prompt.size(); ++at) {
            std::vector<size_t> &places = places_[window_at(prompt, at)];
            if (places.size() < kMaxPlaces) {
                places.push_back(at);
            }
        }
    }

    Comparison compare(const NearbyPrompt &stored) const {
        std::vector<SharedRun> runs;
        for (size_t at = 0; at + kMinRunTokens <= stored.rest.size();) {
            const SharedRun run = longest_run_through(stored, at);
            if (run.length > 0) {
                runs.push_back(run);
            }
            at = std::max(at + 1, run.in_stored + run.length);
        }

        // Text that occurs twice gives runs that overlap in the prompt. The longer one is the true match.
        std::stable_sort(runs.begin(), runs.end(), [](const auto &a, const auto &b) { return a.length > b.length; });
        Comparison comparison{&stored};
        std::vector<bool> is_shared(prompt_.size());
        for (const SharedRun &run : runs) {
            const auto first = is_shared.begin() + run.in_prompt;
            const size_t n_new = std::count(first, first + run.length, false);
            if (n_new >= kMinRunTokens) {
                std::fill_n(first, run.length, true);
                comparison.runs.push_back(run);
                comparison.n_shared += n_new;
            }
        }
        std::sort(comparison.runs.begin(), comparison.runs.end(),
                  [](const auto &a, const auto &b) { return a.in_prompt < b.in_prompt; });
        return comparison;
    }

  private:
    static std::string_view window_at(const Tokens &tokens, size_t at) {
        return {reinterpret_cast<const char *>(&tokens[at]), kMinRunTokens * sizeof(tokens[at])};
    }

    // The run is empty if the prompt lacks the window of tokens at `at`.
    SharedRun longest_run_through(const NearbyPrompt &stored, size_t at) const {
        SharedRun longest;
        const auto found = places_.find(window_at(stored.rest, at));
        if (found == places_.end()) {
            return longest;
        }
        for (const size_t place : found->second) {
            if (place < stored.fork) {
                continue;
            }
            const auto here = stored.rest.begin() + at;
            const auto there = prompt_.begin() + place;
            const auto back = std::make_reverse_iterator(here);
            const size_t n_after = std::mismatch(here, stored.rest.end(), there, prompt_.end()).first - here;
            const size_t n_before =
                std::mismatch(back, stored.rest.rend(), std::make_reverse_iterator(there), prompt_.rend() - stored.fork)
                    .first -
                back;
            if (n_before + n_after > longest.length) {
                longest = {place - n_before, at - n_before, n_before + n_after};
            }
        }
        return longest;
    }

    const Tokens &prompt_;
    std::unordered_map<std::string_view, std::vector<size_t>> places_; // where each window of tokens starts
};

// The report's "kind" of change, with a sentence on it and one on how a client avoids it.
struct ChangeKind {
    const char *name;
    std::string summary;
    const char *remedy;
};

ChangeKind classify_change(const IdentifiedPrompt &named, const Comparison &comparison, size_t n_versions) {
    const auto is_earlier_in_stored = [](const auto &a, const auto &b) { return a.in_stored < b.in_stored; };
    if (!std::is_sorted(comparison.runs.begin(), comparison.runs.end(), is_earlier_in_stored)) {
        return {"reordered", "The stored text comes in another order.",
                "Keep notes and tools in one order, and put those that vary at the end of the prompt"};
    }

    const Tokens &prompt = named.prompt.tokens;
    const SharedRun &next = comparison.runs.front();
    const Tokens removed = prefix_of(comparison.stored->rest, next.in_stored);
    const Tokens added(prompt.begin() + comparison.stored->fork, prompt.begin() + next.in_prompt);
    const MessageEnds ends(*named.tokenizer);
    if (ends.positions_in(removed).size() > ends.positions_in(added).size()) {
        const size_t n_dropped = ends.positions_in(removed).size() - ends.positions_in(added).size();
        return {"dropped_messages", join(n_dropped, n_dropped == 1 ? " message was" : " messages were", " dropped."),
                "Drop many old messages at once, and so less often"};
    }
    const char *move_it = "Move the text that changes to the end of the prompt";
    if (n_versions >= kMinStoredVersions) {
        return {"keeps_changing",
                join("This place keeps changing: at least ", n_versions, " stored prompts differ here too."), move_it};
    }
    if (removed.empty()) {
        return {"inserted", join("Text of ", added.size(), " tokens was inserted."), move_it};
    }
    if (added.empty()) {
        return {"removed", join("Text of ", removed.size(), " tokens was removed."), move_it};
    }
    return {"replaced", join("Text of ", removed.size(), " tokens was replaced by ", added.size(), "."), move_it};
}

} // namespace

std::optional<Json> describe_change(const IdentifiedPrompt &named, const std::vector<NearbyPrompt> &stored,
                                    bool can_reuse_edits) {
    size_t first_fork = named.prompt.size();
    for (const NearbyPrompt &prompt : stored) {
        first_fork = std::min(first_fork, prompt.fork);
    }
    const RunFinder finder(named.prompt.tokens, first_fork);
    Comparison closest;
    std::set<std::pair<size_t, Tokens>> versions; // One text may be stored at several levels.
    for (const NearbyPrompt &prompt : stored) {
        Comparison comparison = finder.compare(prompt);
        if (!comparison.runs.empty()) {
            versions.emplace(prompt.fork, prefix_of(prompt.rest, comparison.runs.front().in_stored + kMinRunTokens));
        }
        if (comparison.n_shared > closest.n_shared) {
            closest = std::move(comparison);
        }
    }
    const size_t n_versions = versions.size();
    if (n_versions == 0) {
        return std::nullopt;
    }
    const ChangeKind kind = classify_change(named, closest, n_versions);
    const char *alternative = ", or accept approximate KV with \"reuse_edits\": true or --reuse-edits";
    return Json{{"kind", kind.name},
                {"tokens_stored_after", closest.n_shared},
                {"stored_versions", n_versions},
                {"summary", join(kind.summary, " After the fork, ", closest.n_shared,
                                 " of the prompt's tokens are stored, but on another prefix.")},
                {"advice", join(kind.remedy, can_reuse_edits ? alternative : "", ".")}};
}

} // namespace kvseq
