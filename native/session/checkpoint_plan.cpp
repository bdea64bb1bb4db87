#include "session/checkpoint_plan.h"

namespace kvseq {
namespace {

constexpr size_t kMinTokensSavedAtFork = 16;

// How far before a prompt's end llama-server takes the earlier of its own two last checkpoints.
size_t server_checkpoint_offset(const ContextSizes &sizes) {
    constexpr size_t kOffsetOfLast = 4;
    return std::min(sizes.n_batch, sizes.n_ubatch + kOffsetOfLast);
}

} // namespace

std::set<size_t> plan_checkpoints(const Prompt &prompt, size_t n_held, const Lookup::Result &found,
                                  const ContextSizes &sizes, const SessionServices &services) {
    // For a repeat of the prompt. Its last token is always evaluated, for its logits.
    const Tokens restorable = prompt.prefix(prompt.size() - 1);
    std::set<size_t> positions{restorable.size()};

    const std::vector<size_t> message_ends = services.message_ends.positions_in(restorable);
    if (!message_ends.empty()) {
        positions.insert(message_ends.front()); // for a new chat on the same system prompt
        positions.insert(message_ends.back());  // for another answer
    }
    if (message_ends.size() >= 2) {
        positions.insert(message_ends[message_ends.size() - 2]); // for an edit of the last message
    }
    // A chat template may render anew all that follows the user's last message.
    positions.insert(services.last_user_end(restorable));

    // Where this prompt leaves the stored ones, others may too.
    const size_t fork = std::max(found.hit.n_in_trie, found.n_pending);
    if (fork >= found.hit.length() + kMinTokensSavedAtFork) {
        positions.insert(fork);
    }
    // For an edit near the end. The server takes one here when it prefills, but a restore would skip it.
    const size_t offset = server_checkpoint_offset(sizes);
    if (offset < prompt.size()) {
        positions.insert(prompt.size() - offset);
    }

    // For another question about the same images.
    positions.insert(std::find_if(restorable.rbegin(), restorable.rend(), is_media).base() - restorable.begin());

    // What is stored, or is in a pending save, has its own checkpoints.
    const size_t first_new = std::max({n_held, found.hit.length() + 1, found.n_pending});
    std::set<size_t> planned;
    for (const size_t position : positions) {
        planned.insert(outside_media(prompt.tokens, position));
    }
    planned.erase(planned.begin(), planned.lower_bound(first_new));
    return planned;
}

} // namespace kvseq
