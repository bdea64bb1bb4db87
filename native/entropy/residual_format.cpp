#include "entropy/residual_format.h"

#include <algorithm>

namespace kvseq::entropy {

Bytes contexts_of(const ScaleClasses &classes) {
    Bytes contexts(classes.row_offsets.size() * classes.group_classes.size());
    // A local copy cannot alias the bytes being written, so the inner loop vectorizes.
    const std::vector<int8_t> group_classes(classes.group_classes.begin(), classes.group_classes.end());
    uint8_t *out = contexts.data();
    for (const int offset : classes.row_offsets) {
        for (const int8_t scale_class : group_classes) {
            *out++ = static_cast<uint8_t>(std::clamp(scale_class + offset, 0, kClasses - 1));
        }
    }
    return contexts;
}

size_t count_planes(const Bytes &contexts) {
    size_t count = 0;
    for (const uint8_t context : contexts) {
        count += shift_of(context);
    }
    return count;
}

std::vector<uint32_t> column_order(const std::vector<uint32_t> &group_of_column) {
    const size_t n_groups = group_of_column.size() / rans::kGroupSize;
    std::vector<uint32_t> order(group_of_column.size());
    std::vector<uint32_t> n_filled(n_groups);
    for (size_t column = 0; column < group_of_column.size(); ++column) {
        const uint32_t group = group_of_column[column];
        require_valid(group < n_groups && n_filled[group] < rans::kGroupSize, "columns are sorted into too few groups");
        order[group * rans::kGroupSize + n_filled[group]] = column;
        ++n_filled[group];
    }
    return order;
}

} // namespace kvseq::entropy
