// Builds rANS tables from weights and from frequencies.
#include "entropy/rans/rans.h"

#include <algorithm>

namespace kvseq::rans {
namespace {

Table::StartsByPair starts_by_pair(const Table &table, size_t offset) {
    Table::StartsByPair starts{};
    for (size_t pair = 0; pair < starts.size(); ++pair) {
        const size_t symbol = 2 * pair + offset;
        starts[pair] = static_cast<uint16_t>(symbol < kAlphabetSize ? table.start(symbol) : kTotalSlots);
    }
    return starts;
}

} // namespace

Frequencies normalize(const std::array<double, kAlphabetSize> &weights) {
    double sum = 0;
    for (const double weight : weights) {
        sum += weight;
    }
    Frequencies frequencies{};
    int unassigned = kTotalSlots;
    for (size_t symbol = 0; symbol < kAlphabetSize; ++symbol) {
        const double share = sum > 0 ? weights[symbol] / sum * kTotalSlots : 0;
        frequencies[symbol] = static_cast<uint16_t>(std::max(1.0, share + 0.5));
        unassigned -= frequencies[symbol];
    }
    // Rounding leaves a few slots too many or too few. The largest frequency is the one least harmed by the change.
    uint16_t &largest = *std::max_element(frequencies.begin(), frequencies.end());
    largest = static_cast<uint16_t>(largest + unassigned);
    return frequencies;
}

Table::Table(const Frequencies &frequencies) {
    uint32_t first_slot = 0;
    for (size_t symbol = 0; symbol < kAlphabetSize; ++symbol) {
        const uint32_t n_slots = frequencies[symbol];
        const uint32_t end_slot = first_slot + n_slots;
        require_valid(n_slots > 0 && end_slot <= kTotalSlots, "a frequency is out of range");
        ranges[symbol] = first_slot | (n_slots << 16);
        std::fill(first_symbol_in_bucket.begin() + ceil_div(first_slot, kSlotsPerBucket),
                  first_symbol_in_bucket.begin() + ceil_div(end_slot, kSlotsPerBucket), symbol);
        first_slot = end_slot;
    }
    require_valid(first_slot == kTotalSlots, "frequencies do not add up");

    starts_plus_0 = starts_by_pair(*this, 0);
    starts_plus_1 = starts_by_pair(*this, 1);
    starts_plus_2 = starts_by_pair(*this, 2);
    starts_plus_4 = starts_by_pair(*this, 4);
    starts_plus_8 = starts_by_pair(*this, 8);
}

} // namespace kvseq::rans
