#include "store/admission.h"

#include <cmath>

namespace kvseq::store {
namespace {

constexpr double kSameHeat = 0.5; // visits within a factor of 1.4 count as equal
constexpr const char *kRefused = "refused:";
// Each takes about 50 bytes of the index, so all fit in the room that every write leaves under the cap.
constexpr size_t kMostRefusals = 512;

std::string refusal_name(const Digest &key) { return kRefused + key.hex().substr(0, 16); }

// Of this request, and of all earlier ones that were refused.
double demand_for(Transaction &change, const Digest &key) {
    const double now = change.config().heat(), earlier = change.index().number(refusal_name(key));
    return earlier == 0 ? now : add_heat(earlier, now);
}

} // namespace

Digest prefix_key(const Digest &identity, const Tokens &tokens, size_t count) {
    const std::array parts{identity, digest({tokens.data(), count * sizeof(int32_t)})};
    return digest({parts.data(), sizeof parts});
}

double add_heat(double heat, double visit) {
    const double top = std::max(heat, visit);
    return top + std::log2(std::exp2(heat - top) + std::exp2(visit - top));
}

bool admit(Transaction &change, const Record &record, const Digest &key, const Spared &spared, uint64_t earlier_bytes) {
    const double heat = demand_for(change, key);
    const bool has_precedence = change.config().is_warming && earlier_bytes <= change.capacity() / 2;
    if (change.config().is_disk_full(change.index()) ||
        !change.make_room(record.file_size(), spared, has_precedence ? HUGE_VAL : heat + kSameHeat)) {
        return false;
    }
    change.put(record, heat);
    return true;
}

void count_refusals(Transaction &change, const std::vector<Digest> &keys) {
    for (size_t i = 0; i < std::min(keys.size(), kMostRefusals); ++i) {
        change.index().set_number(refusal_name(keys[i]), demand_for(change, keys[i]));
    }
    change.index().trim_numbers(kRefused, kMostRefusals);
}

} // namespace kvseq::store
