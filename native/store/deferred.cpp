#include "store/deferred.h"

#include "store/checkpoints.h"

#include <algorithm>

namespace kvseq::store {
namespace {

constexpr uint32_t kGapDivisor = 8; // so the checkpoints written grow with the logarithm of a conversation's length
constexpr size_t kMostConversations = 64;

struct StoredOnPath {
    size_t count = 0;
    uint64_t bytes = 0;
    uint32_t last_position = 0;
};

StoredOnPath stored_on(const Store &store, const Match &path, Level worst) {
    StoredOnPath stored;
    store.query([&](Index &index) {
        stored = {};
        for (const Link &link : path.path) {
            for (const Row &row : index.snapshots(link.id, link.end, worst)) {
                ++stored.count;
                stored.bytes += row.bytes;
                stored.last_position = std::max(stored.last_position, row.begin);
            }
        }
    });
    return stored;
}

uint32_t position_of(const DeferredCheckpoints::Checkpoint &checkpoint) { return checkpoint.record->header.begin; }

void keep_newest(DeferredCheckpoints::Conversation &conversation) {
    auto &all = conversation.checkpoints;
    std::sort(all.begin(), all.end(), [](const auto &a, const auto &b) { return position_of(a) < position_of(b); });
    const auto newest = all.end() - static_cast<ptrdiff_t>(std::min(all.size(), kNewestCheckpoints));
    const auto is_spare = [&](const auto &older) { return position_of(older) != conversation.last_user_end; };
    all.erase(std::remove_if(all.begin(), newest, is_spare), newest);
}

} // namespace

bool may_defer(const Store &store, const Match &path, const Record &checkpoint) {
    const StoredOnPath stored = stored_on(store, path, checkpoint.header.level);
    const bool is_full =
        stored.count >= kMostCheckpoints || stored.bytes + checkpoint.payload.size() > kMostCheckpointBytes;
    return is_full && path.length() - stored.last_position < std::max(kLeastCheckpointGap, path.length() / kGapDivisor);
}

void DeferredCheckpoints::add(const Store &store, Conversation conversation) {
    {
        const std::scoped_lock lock(mutex_);
        for (auto earlier = conversations_.begin(); earlier != conversations_.end();) {
            const size_t n_shared = common_prefix(earlier->tokens, conversation.tokens);
            if (earlier->root != conversation.root || n_shared < earlier->n_settled) {
                ++earlier;
                continue;
            }
            for (Checkpoint &checkpoint : earlier->checkpoints) {
                if (position_of(checkpoint) <= n_shared) {
                    conversation.checkpoints.push_back(std::move(checkpoint));
                }
            }
            earlier = conversations_.erase(earlier);
        }
        keep_newest(conversation);
        conversations_.push_back(std::move(conversation));
    }
    while (conversations_.size() > kMostConversations || bytes() > kMostCheckpointBytes) {
        Conversation oldest;
        {
            const std::scoped_lock lock(mutex_);
            oldest = std::move(conversations_.front());
            conversations_.pop_front();
        }
        write(store, oldest, kLeastCheckpointGap);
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

std::optional<Row> DeferredCheckpoints::last_on(const Match &path) const {
    const std::scoped_lock lock(mutex_);
    std::optional<Row> last;
    for (const Conversation &conversation : conversations_) {
        for (const Checkpoint &checkpoint : conversation.checkpoints) {
            const Header &own = checkpoint.record->header;
            const auto holds_it = [&](const Link &link) { return link.id == own.parent && own.begin <= link.end; };
            if ((!last || own.begin > last->begin) && std::any_of(path.path.begin(), path.path.end(), holds_it)) {
                last = Row{own.id, own.parent, own.profile, own.base, own.kind, own.level, own.begin, own.begin};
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

void DeferredCheckpoints::write(const Store &store, uint32_t least_gap) {
    for (Conversation &conversation : conversations_) {
        write(store, conversation, least_gap);
    }
}

void DeferredCheckpoints::write(const Store &store, Conversation &conversation, uint32_t least_gap) {
    Match written;
    auto &waiting = conversation.checkpoints;
    for (auto next = waiting.begin(); next != waiting.end();) {
        // The next turn may replace all after the settled tokens, so their checkpoint stands in for near ones there.
        const uint32_t position = position_of(*next), last = position_of(waiting.back());
        const uint32_t reach = position == conversation.n_settled && last - position < least_gap ? last : position;
        const uint32_t gap = reach - stored_on(store, next->path, next->record->header.level).last_position;
        if (gap < least_gap || store.append({{*next->record}, {next->key}}) != Store::Outcome::stored) {
            ++next;
            continue;
        }
        written = next->path;
        const std::scoped_lock lock(mutex_);
        next = waiting.erase(next);
    }
    if (written.length() > 0) {
        thin_checkpoints(store, written, {UINT32_MAX, conversation.last_user_end, nullptr});
    }
}

} // namespace kvseq::store
