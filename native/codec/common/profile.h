// A profile: what calibration learns about a model. model/profile_file.h reads and writes profiles.
#pragma once

#include "base/digest.h"
#include "codec/common/geometry.h"
#include "kernels/gemm_i7.h"

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace kvseq::codec {

// Prediction along the sequence is a linear filter with this many inputs, or taps: the previous token; a running mean;
// the latest position that ends in the same n-gram; and a running mean of the positions that hold the same token.
constexpr size_t kTaps = 4;
// The filter has a set of coefficients for each length of n-gram matched: 0, 1, 2, 4 or 8 tokens.
constexpr size_t kMatchKinds = 5;
// The coefficients are stored as multiples of this.
constexpr float kTapUnit = 1.0F / 64;
// The first positions are attention sinks, unlike all others. Nothing is predicted from them.
constexpr size_t kSinkTokens = 4;

// The linear maps of one stage. A token's vector there, of D values, is
//
//     mean + basis * x,   where   x = predicted + axes * y
//                         and     [predicted; memory] = mix * [x; memory] of the stage before.
//
// Only y is coded. Squared error in x approximates KL. The pair [x; memory] is called the stage's summary.
struct StageModel {
    enum Part : uint8_t {
        mean,        // f32[D]
        basis,       // a lower-triangular 8-bit matrix for each head, one after another
        basis_scale, // f32[D], by output
        mix,         // a 7-bit matrix, which the first stage lacks
        mix_scale,   // f32[D + memory], by output
        axes,        // an 8-bit matrix, D by D
        axis_scale,  // f32[D], by input
        taps,        // i8[kMatchKinds][kTaps][D]
        // The rest are empty unless the profile also predicts from H values of a draft model's KV.
        draft_norm,  // f32[2][H]: the mean and the inverse standard deviation of each of those values
        draft_mix,   // a 7-bit matrix from those values to D outputs, which are added to `predicted`
        draft_scale, // f32[D], by output
        n_parts
    };
    // The names of the parts' tensors in a profile's file.
    static constexpr std::array<const char *, n_parts> kNames{"mean",       "basis",     "basis_scale", "mix",
                                                              "mix_scale",  "axes",      "axis_scale",  "taps",
                                                              "draft_norm", "draft_mix", "draft_scale"};
    static constexpr bool is_float(size_t part) {
        return part != basis && part != mix && part != axes && part != taps && part != draft_mix;
    }

    std::array<View, n_parts> parts;
    // Where large products run, or null for the CPU. Profile::storage keeps the device alive.
    kernels::Device *device = nullptr;

    const float *floats(Part part) const { return reinterpret_cast<const float *>(parts[part].data); }
    const int8_t *bytes(Part part) const { return reinterpret_cast<const int8_t *>(parts[part].data); }

    // The matrices, as the kernels take them. `slice` is this stage's.
    kernels::WeightsI7 mix_weights() const;
    kernels::WeightsI8 axis_weights(const Slice &slice) const;
    kernels::WeightsI8 basis_weights(const Slice &slice, size_t part) const;
};

// What calibration measured: KL = floor + gain * step ^ power, and the step that it chose for each level.
struct Fidelity {
    float floor = 0;
    float gain = 0;
    float power = 2;
    // A step is 0 if none keeps that level's promise.
    float high_step = 0;
    float compact_step = 0;

    // The step that gives about that KL. Throws KVSEQ_ERR_PROFILE if the KL is not above the floor.
    float step_for(double kl) const;
};

struct Profile {
    Digest id;  // the digest of the profile's file
    Digest key; // the weights and settings that `fidelity` was measured with
    std::string model_name;
    Geometry geometry;
    Geometry draft;       // the draft model's, which has no layers unless the profile predicts from one
    uint32_t n_sinks = 0; // how many leading positions the encoder keeps exactly
    Fidelity fidelity;
    std::vector<StageModel> stages;
    // The maps of a sliding window's own layers, or null. They are valid for as long as this profile is.
    std::shared_ptr<const Profile> window;
    // Owns what the stages point into.
    std::vector<std::shared_ptr<const void>> storage;

    // Moves the values into `storage`, and returns a view of them for a stage's part.
    template <class T> View keep(std::vector<T> values) {
        auto owned = std::make_shared<const std::vector<T>>(std::move(values));
        storage.push_back(owned);
        return *owned;
    }

    // The number of values in the largest summary that a stage hands to the next.
    size_t summary_width() const;
    // Throws KVSEQ_ERR_FORMAT unless every part has the size that the geometry implies.
    void check() const;
};

// Finds a profile by its id. Throws KVSEQ_ERR_PROFILE if there is no such profile.
using ProfileSource = std::function<std::shared_ptr<const Profile>(const Digest &)>;

} // namespace kvseq::codec
