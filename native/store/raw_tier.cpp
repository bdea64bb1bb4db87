#include "store/raw_tier.h"

#include <algorithm>
#include <tuple>

namespace kvseq::store {
namespace {

// These name numbers in the index.
constexpr const char *kCompactionsName = "compactions";
constexpr const char *kSlowDiskUntilName = "slow_disk_until";

constexpr double kSlowDiskSeconds = 24 * 3600;

// What writing that much can add to the store's size. The files are rounded up to blocks, and are not many.
uint64_t with_overhead(uint64_t bytes) { return bytes + 2 * kMaxOverheadBytes; }

// Returns the child that shares the most with its parent, and of several the one that was used last; or null.
const Row *main_child(const std::vector<Row> &rows, const Digest &parent) {
    const Row *best = nullptr;
    for (const Row &row : rows) {
        const bool is_better = !best || std::tie(row.begin, row.last_used) > std::tie(best->begin, best->last_used);
        if (row.parent == parent && is_better) {
            best = &row;
        }
    }
    return best;
}

} // namespace

RawTier::RawTier(const Config &config, Index &index) {
    std::tie(bytes_, largest_chunk_bytes_) = index.total_and_largest_raw_bytes();
    const uint64_t capacity = config.capacity(index);
    free_bytes_ = capacity - std::min(config.usage(index), capacity);
    if (config.clock() >= index.number(kSlowDiskUntilName) && !config.is_disk_full(index)) {
        max_bytes_ = std::min(config.max_raw_bytes.value_or(capacity / 4), capacity);
    }
}

RawTier RawTier::of(const Store &store) {
    RawTier tier;
    store.query([&](Index &index) { tier = RawTier(store.config(), index); });
    return tier;
}

bool RawTier::has_room_for(uint64_t raw_bytes) const {
    const uint64_t kept_free = std::max(largest_chunk_bytes_, raw_bytes);
    return bytes_ + round_up(raw_bytes, kBlockBytes) <= max_bytes_ &&
           with_overhead(raw_bytes) + kept_free <= free_bytes_;
}

bool RawTier::could_hold(uint64_t raw_bytes) const { return raw_bytes <= std::min(max_bytes_, free_bytes_ + bytes_); }

bool RawTier::is_in_the_way_of(uint64_t record_bytes) const {
    return bytes_ > 0 && with_overhead(record_bytes) + largest_chunk_bytes_ > free_bytes_;
}

Visit note_slow_disk(const Config &config) {
    Visit visit;
    visit.set[kSlowDiskUntilName] = config.clock() + kSlowDiskSeconds;
    return visit;
}

std::map<Digest, double> last_uses(std::vector<Row> raw_chunks) {
    std::map<Digest, double> times;
    for (const Row &row : raw_chunks) {
        times[row.id] = row.last_used;
    }
    // A child begins after its parent does, so this order goes from the leaves up.
    std::sort(raw_chunks.begin(), raw_chunks.end(), [](const Row &a, const Row &b) { return a.begin > b.begin; });
    for (const Row &row : raw_chunks) {
        if (const auto parent = times.find(row.parent); parent != times.end()) {
            parent->second = std::max(parent->second, times.at(row.id));
        }
    }
    return times;
}

std::vector<Row> coldest_path(std::vector<Row> raw_chunks, double cold_before) {
    if (raw_chunks.empty()) {
        return {};
    }
    const std::map<Digest, double> times = last_uses(raw_chunks);
    const auto rank = [&](const Row &row) { return std::pair(std::max(times.at(row.id), cold_before), row.begin); };
    std::vector<Row> path{*std::min_element(raw_chunks.begin(), raw_chunks.end(),
                                            [&](const Row &a, const Row &b) { return rank(a) < rank(b); })};
    // The bound on the path's length matters only if a damaged index has a cycle.
    while (path.size() < raw_chunks.size()) {
        const Row *child = main_child(raw_chunks, path.back().id);
        if (!child) {
            break;
        }
        path.push_back(*child);
    }
    return path;
}

void replace_raw_chunks(const Store &store, const std::vector<Record> &compressed) {
    const Config &config = store.config();
    store.change([&](Transaction &change) {
        for (const Record &record : compressed) {
            const Digest &id = record.header.id;
            if (!change.index().find(id)) {
                break;
            }
            const Header stored = read_header(config.record(id));
            if (stored.coding != Coding::raw || stored.end() != record.header.end()) {
                break;
            }
            change.put(record, config.heat());
            config.files->sync(config.folder()); // A power cut must not keep the next chunk, and lose this one.
        }
        change.index().set_number(kCompactionsName, change.index().number(kCompactionsName) + 1);
    });
}

size_t count_tokens(const std::vector<Row> &chunks) {
    size_t n_tokens = 0;
    for (const Row &chunk : chunks) {
        n_tokens += chunk.end - chunk.begin;
    }
    return n_tokens;
}

uint64_t count_compactions(Index &index) { return index.byte_count(kCompactionsName); }

} // namespace kvseq::store
