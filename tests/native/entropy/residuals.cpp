// The coder of residual matrices, and its tables.
#include "entropy/residuals.h"

#include "base/digest.h"
#include "entropy/tables.h"
#include "round_trip.h"

#include <algorithm>
#include <cmath>

namespace kvseq::test {
namespace {

// The scale falls from column to column and varies from row to row. Some rows are zero, and a few values are outliers
// that need an escape.
std::vector<int16_t> random_residuals(Random &random, entropy::Extent extent) {
    constexpr long kLimit = entropy::kMaxResidual;
    std::vector<int16_t> values;
    const float matrix_scale = std::exp2(uniform(random) * 14 - 3);
    for (size_t row = 0; row < extent.rows; ++row) {
        const bool is_zero_row = random() % 8 == 0;
        const float row_scale = is_zero_row ? 0 : matrix_scale * std::exp2(noise(random));
        for (size_t column = 0; column < extent.columns; ++column) {
            const bool is_outlier = random() % 500 == 0;
            const float scale = is_outlier ? 2e4F : row_scale / static_cast<float>(1 + column);
            values.push_back(static_cast<int16_t>(std::clamp(std::lround(noise(random) * scale), -kLimit, kLimit)));
        }
    }
    return values;
}

void check_residuals_round_trip(const std::vector<int16_t> &values, entropy::Extent extent, bool sort_columns) {
    const auto encode = [&] { return entropy::encode_residuals(values.data(), extent, sort_columns); };
    const auto decode = [&](View coded, int16_t *out) { entropy::decode_residuals(coded, extent, out); };
    check_round_trip(values, encode, decode);
}

TEST(residuals_round_trip) {
    const entropy::Extent zeros{100, 48};
    check_residuals_round_trip(std::vector<int16_t>(zeros.rows * zeros.columns), zeros, /*sort_columns=*/false);

    Random random(3);
    for (int trial = 0; trial < 150; ++trial) {
        const size_t max_rows = trial % 5 == 0 ? 256 : 20;
        const entropy::Extent extent{1 + random() % max_rows, rans::kGroupSize * (1 + random() % 24)};
        check_residuals_round_trip(random_residuals(random, extent), extent, /*sort_columns=*/trial % 2 == 1);
    }
}

TEST(every_truncation_of_residuals_is_refused) {
    Random random(4);
    const entropy::Extent extent{40, 64};
    std::vector<int16_t> values = random_residuals(random, extent);
    const Bytes coded = entropy::encode_residuals(values.data(), extent, /*sort_columns=*/true);
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        for (size_t size = 0; size < coded.size(); ++size) {
            // The copy has the exact size, so that a sanitizer sees any read past its end.
            const Bytes truncated = View(coded.data(), size).copy();
            CHECK(status_of([&] { entropy::decode_residuals(truncated, extent, values.data()); }) == KVSEQ_ERR_FORMAT);
        }
    }
}

TEST(the_tables_are_those_of_the_format) {
    Writer all;
    for (size_t tail = 0; tail < entropy::kTails; ++tail) {
        for (int scale_class = 0; scale_class < entropy::kClasses; ++scale_class) {
            all.put(entropy::tables_for(tail)[scale_class].ranges);
        }
    }
    CHECK(digest(all.bytes).hex() == "07ab9c019e8f39d388a4ed56d4886694");
}

} // namespace
} // namespace kvseq::test
