#include "store/deferred.h"

#include "store/checkpoints.h"

#include <algorithm>
#include <utility>

namespace kvseq::store {
namespace {

using Checkpoint = DeferredCheckpoints::Checkpoint;
using Conversation = DeferredCheckpoints::Conversation;

// A crash may lose up to one part in this many of a conversation. The gap between written checkpoints thus grows with
// the conversation, and their number grows only with the logarithm of its length.
constexpr uint32_t kMaxLossDivisor = 8;

// Each conversation holds its tokens too, so their number is bounded even if their checkpoints are small.
constexpr size_t kMaxDeferredConversations = 64;

uint32_t position_of(const Checkpoint &checkpoint) { return checkpoint.record->header.begin; }

// The totals of the checkpoints that are stored along a path.
struct StoredCheckpoints {
    size_t count = 0;
    uint64_t bytes = 0;
    uint32_t last_position = 0; // 0 if there are none
};

StoredCheckpoints sum_stored_checkpoints(Index &index, const Match &match, Level worst) {
    StoredCheckpoints stored;
    for (const Link &link : match.path) {
        for (const Row &row : index.checkpoints(link.id, link.end, worst)) {
            ++stored.count;
            stored.bytes += row.bytes;
            stored.last_position = std::max(stored.last_position, row.begin);
        }
    }
    return stored;
}

// Returns the position of the last stored checkpoint on the path to a deferred one, or 0 if there is none. The search
// goes backwards, and so it usually reads only the last few links.
uint32_t last_stored_position(const Store &store, const Checkpoint &deferred) {
    const std::vector<Link> &path = deferred.path.path;
    uint32_t position = 0;
    store.query([&](Index &index) {
        for (auto link = path.rbegin(); link != path.rend(); ++link) {
            const std::vector<Row> latest_first = index.checkpoints(link->id, link->end, deferred.record->header.level);
            if (!latest_first.empty()) {
                position = latest_first.front().begin;
                return;
            }
        }
    });
    return position;
}

// Returns the furthest position for which a checkpoint would be written. That is usually its own.
//
// The exception is the checkpoint at the end of the settled tokens, if the conversation's last one is near it. The next
// turn may replace all the tokens between the two, so the settled one is the better one to write for both.
uint32_t position_served_by(const Checkpoint &checkpoint, const Conversation &conversation, uint32_t min_gap) {
    const uint32_t position = position_of(checkpoint);
    const uint32_t last_position = position_of(conversation.checkpoints.back());
    const bool stands_in_for_last = position == conversation.n_settled && last_position - position < min_gap;
    return stands_in_for_last ? last_position : position;
}

// Stores a checkpoint if it would serve a position that lies at least `min_gap` tokens after the last stored one.
// Returns whether it was stored.
bool store_if_far_enough(const Store &store, const Checkpoint &checkpoint, const Conversation &conversation,
                         uint32_t min_gap) {
    const uint32_t gap =
        position_served_by(checkpoint, conversation, min_gap) - last_stored_position(store, checkpoint);
    if (gap < min_gap) {
        return false;
    }
    RecordChain offer;
    offer.records.push_back(*checkpoint.record);
    offer.keys.push_back(checkpoint.key);
    return store.append(offer) == Store::Outcome::stored;
}

// Sorts a conversation's checkpoints by position, and drops those that its next turn will not need.
void keep_needed_checkpoints(Conversation &conversation) {
    std::vector<Checkpoint> &all = conversation.checkpoints;
    std::sort(all.begin(), all.end(),
              [](const Checkpoint &a, const Checkpoint &b) { return position_of(a) < position_of(b); });
    std::vector<Checkpoint> needed;
    for (size_t i = 0; i < all.size(); ++i) {
        const size_t n_later = all.size() - 1 - i;
        if (is_needed_by_next_turn(position_of(all[i]), n_later, conversation.last_user_end)) {
            needed.push_back(std::move(all[i]));
        }
    }
    all = std::move(needed);
}

bool lies_on(const Header &checkpoint, const Match &match) {
    return std::any_of(match.path.begin(), match.path.end(),
                       [&](const Link &link) { return link.id == checkpoint.parent && checkpoint.begin <= link.end; });
}

} // namespace

bool may_defer(const Store &store, const Match &path, const Record &checkpoint) {
    StoredCheckpoints stored;
    store.query([&](Index &index) { stored = sum_stored_checkpoints(index, path, checkpoint.header.level); });
    if (!exceeds_checkpoint_budget(stored.count + 1, stored.bytes + checkpoint.payload.size())) {
        return false;
    }
    const uint32_t gap = path.length() - stored.last_position;
    return gap < std::max(kMinCheckpointGap, path.length() / kMaxLossDivisor);
}

void DeferredCheckpoints::add(const Store &store, Conversation conversation) {
    {
        const std::scoped_lock lock(mutex_);
        take_over_earlier_turns(conversation);
        keep_needed_checkpoints(conversation);
        conversations_.push_back(std::move(conversation));
    }
    while (holds_too_much()) {
        Conversation oldest = pop_oldest();
        write_conversation(store, oldest, kMinCheckpointGap);
    }
}

// Forgets the earlier turns of a conversation, and moves to it their checkpoints that lie on its tokens. The caller
// holds the mutex.
void DeferredCheckpoints::take_over_earlier_turns(Conversation &conversation) {
    auto other = conversations_.begin();
    while (other != conversations_.end()) {
        const size_t n_shared = common_prefix(other->tokens, conversation.tokens);
        const bool is_earlier_turn = other->root == conversation.root && n_shared >= other->n_settled;
        if (!is_earlier_turn) {
            ++other;
            continue;
        }
        for (Checkpoint &checkpoint : other->checkpoints) {
            if (position_of(checkpoint) <= n_shared) {
                conversation.checkpoints.push_back(std::move(checkpoint));
            }
        }
        other = conversations_.erase(other);
    }
}

uint64_t DeferredCheckpoints::bytes() const {
    uint64_t sum = 0;
    for (const Conversation &conversation : conversations_) {
        for (const Checkpoint &checkpoint : conversation.checkpoints) {
            sum += checkpoint.record->payload.size();
        }
    }
    return sum;
}

// All the conversations together may take as much memory as the budget lets one of them take on disk.
bool DeferredCheckpoints::holds_too_much() const {
    return conversations_.size() > kMaxDeferredConversations || bytes() > kMaxCheckpointBytes;
}

DeferredCheckpoints::Conversation DeferredCheckpoints::pop_oldest() {
    const std::scoped_lock lock(mutex_);
    Conversation oldest = std::move(conversations_.front());
    conversations_.pop_front();
    return oldest;
}

std::optional<Row> DeferredCheckpoints::last_on(const Match &path) const {
    const std::scoped_lock lock(mutex_);
    std::optional<Row> last;
    for (const Conversation &conversation : conversations_) {
        for (const Checkpoint &checkpoint : conversation.checkpoints) {
            const Header &header = checkpoint.record->header;
            const bool is_later = !last || header.begin > last->begin;
            if (is_later && lies_on(header, path)) {
                last = Row::from(header);
            }
        }
    }
    return last;
}

std::shared_ptr<const Record> DeferredCheckpoints::find(const Digest &id) const {
    const std::scoped_lock lock(mutex_);
    for (const Conversation &conversation : conversations_) {
        for (const Checkpoint &checkpoint : conversation.checkpoints) {
            if (checkpoint.record->header.id == id) {
                return checkpoint.record;
            }
        }
    }
    return nullptr;
}

void DeferredCheckpoints::write(const Store &store, uint32_t min_gap) {
    for (Conversation &conversation : conversations_) {
        write_conversation(store, conversation, min_gap);
    }
}

void DeferredCheckpoints::write_conversation(const Store &store, Conversation &conversation, uint32_t min_gap) {
    Match last_written_path;
    auto next = conversation.checkpoints.begin();
    while (next != conversation.checkpoints.end()) {
        if (store_if_far_enough(store, *next, conversation, min_gap)) {
            last_written_path = next->path;
            const std::scoped_lock lock(mutex_);
            next = conversation.checkpoints.erase(next);
        } else {
            ++next;
        }
    }

    if (last_written_path.length() > 0) {
        // Without `ends_message`, thinning looks for no replaced answers. Each turn's own save has dealt with those.
        MessageBoundaries turns;
        turns.last_user_end = conversation.last_user_end;
        thin_checkpoints(store, last_written_path, turns);
    }
}

} // namespace kvseq::store
