#include "store/admission.h"

#include "store/heat.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

namespace kvseq::store {
namespace {

// Counts of visits that are within a factor of 1.4, which is 2^0.5, are taken to be equal.
constexpr double kHeatTolerance = 0.5;

// A refused prefix is a number in the index. Its name is this text and the start of its key, and its value is the heat
// of its refusals.
constexpr const char *kRefusalNamePrefix = "refused:";
constexpr size_t kRefusalKeyDigits = 16;
// Each takes about 50 bytes of the index, so this many fit in the room that every write leaves under the cap.
constexpr size_t kMaxRefusals = 512;

std::string refusal_name(const Digest &key) { return kRefusalNamePrefix + key.hex().substr(0, kRefusalKeyDigits); }

// Returns the heat of the present request for a prefix, together with all the earlier ones that were refused.
double demand_for(Transaction &change, const Digest &key) {
    const double present = change.config().heat();
    const double refused = change.index().number(refusal_name(key));
    const bool was_refused = refused != 0;
    return was_refused ? add_heat(refused, present) : present;
}

} // namespace

Digest prefix_key(const Digest &identity, const Tokens &tokens, size_t count) {
    const View prefix(tokens.data(), count * sizeof(int32_t));
    const std::array<Digest, 2> parts{identity, digest(prefix)};
    return digest(View(parts.data(), sizeof parts));
}

bool admit(Transaction &change, const Record &record, const Digest &key, const ProtectedIds &spared,
           uint64_t earlier_bytes) {
    const double heat = demand_for(change, key);
    if (change.config().is_disk_full(change.index())) {
        return false;
    }
    const bool has_precedence = change.config().is_warming && earlier_bytes <= change.capacity() / 2;
    const double max_evicted_heat = has_precedence ? HUGE_VAL : heat + kHeatTolerance;
    if (!change.make_room(record.file_size(), spared, max_evicted_heat)) {
        return false;
    }
    change.put(record, heat);
    return true;
}

void count_refusals(Transaction &change, const std::vector<Digest> &keys) {
    const size_t n_counted = std::min(keys.size(), kMaxRefusals);
    for (size_t i = 0; i < n_counted; ++i) {
        change.index().set_number(refusal_name(keys[i]), demand_for(change, keys[i]));
    }
    change.index().trim_numbers(kRefusalNamePrefix, kMaxRefusals);
}

} // namespace kvseq::store
