// A profile stays small beside its model.
#include "codec/common/profile_dims.h"

#include "fixtures/native/check.h"

namespace kvseq::test {
namespace {

codec::Geometry equal_layers(size_t n_layers, const codec::Heads &heads) {
    return {std::vector<codec::Heads>(n_layers, heads)};
}

void check_profile_budget(size_t n_layers, const codec::Heads &heads, uint64_t n_weights, uint64_t max_bytes) {
    const codec::Geometry geometry = equal_layers(n_layers, heads);
    const codec::ProfileDims dims = codec::ProfileDims::for_model(geometry, n_weights);
    CHECK(dims.joint >= 192 && dims.memory > 0);
    CHECK(dims.profile_bytes(geometry) <= max_bytes);
}

TEST(a_profile_fits_its_budget) {
    check_profile_budget(30, codec::Heads{3, 64, 64}, 134'500'000, 14'400'000);      // SmolLM2-135M
    check_profile_budget(32, codec::Heads{5, 64, 64}, 361'800'000, 38'600'000);      // SmolLM2-360M
    check_profile_budget(24, codec::Heads{32, 64, 64}, 1'711'000'000, 150'000'000);  // SmolLM2-1.7B
    check_profile_budget(32, codec::Heads{8, 128, 128}, 8'030'000'000, 150'000'000); // Llama 3 8B
}

TEST(direct_values_are_predicted_where_they_are_most_of_a_layer) {
    CHECK(codec::ProfileDims::for_model(equal_layers(24, {32, 64, 64}), 1'711'000'000).predicts_direct);
    CHECK(!codec::ProfileDims::for_model(equal_layers(30, {3, 64, 64}), 134'500'000).predicts_direct);
}

} // namespace
} // namespace kvseq::test
