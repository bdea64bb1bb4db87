// What calibration learns about a model. host/profile_file.h reads and writes it.
#pragma once

#include "base/digest.h"
#include "codec/common/geometry.h"
#include "kernels/gemm_i7.h"

#include <memory>

namespace kvseq::codec {

// The previous token; a running mean; the latest position that ends in the same n-gram; and a running
// mean of the positions that hold the same token.
constexpr size_t kTaps = 4;
// Each has its own coefficients: the n-gram matched is of 0, 1, 2, 4 or 8 tokens.
constexpr size_t kMatchKinds = 5;
constexpr float kTapUnit = 1.0F / 64;
// The first positions are attention sinks, unlike all others. Nothing is predicted from them.
constexpr size_t kSinkTokens = 4;

// One stage's maps. With D the stage's width, a token's vector is
//
//     mean + basis * x,   x = predicted + axes * y,   [predicted; memory] = mix * [x; memory] of the stage before
//
// where y is coded, and squared error in x approximates KL.
struct StageModel {
    enum Part : uint8_t {
        mean,        // f32[D]
        basis,       // a lower-triangular 8-bit matrix for each head, one after another
        basis_scale, // f32[D], by output
        mix,         // 7-bit; empty for the first stage
        mix_scale,   // f32[D + memory], by output
        axes,        // 8-bit, D by D
        axis_scale,  // f32[D], by input
        taps,        // i8[kMatchKinds][kTaps][D]
        draft_norm,  // f32[2][H]: the mean and inverse spread of the draft's channels; empty with no draft, as are
        draft_mix,   // 7-bit, from those to D outputs, which add to `predicted`
        draft_scale, // f32[D], by output
        n_parts
    };
    static constexpr std::array<const char *, n_parts> kNames{"mean",       "basis",     "basis_scale", "mix",
                                                              "mix_scale",  "axes",      "axis_scale",  "taps",
                                                              "draft_norm", "draft_mix", "draft_scale"};
    static constexpr bool is_float(size_t part) {
        return part != basis && part != mix && part != axes && part != taps && part != draft_mix;
    }

    std::array<View, n_parts> parts;
    kernels::Device *device = nullptr; // one of the profile's `storage`

    const float *floats(Part part) const { return reinterpret_cast<const float *>(parts[part].data); }
    const int8_t *bytes(Part part) const { return reinterpret_cast<const int8_t *>(parts[part].data); }

    kernels::WeightsI7 mix_weights() const;
    kernels::WeightsI8 axis_weights(const Slice &slice) const {
        return {bytes(axes), slice.width(), slice.width(), device};
    }
    kernels::WeightsI8 basis_weights(const Slice &slice, size_t part) const;
};

// KL = floor + gain * step ^ power, as measured.
struct Fidelity {
    float floor = 0, gain = 0, power = 2;
    float high_step = 0, compact_step = 0; // 0 if no step keeps that level's promise

    // Throws KVSEQ_ERR_PROFILE at or below the floor.
    float step_for(double kl) const;
};

struct Profile {
    Digest id;  // of its file
    Digest key; // the weights and settings that `fidelity` was measured with
    std::string model_name;
    Geometry geometry;
    Geometry draft;       // no layers, unless it predicts from a draft model
    uint32_t n_sinks = 0; // leading positions that are kept as they are
    Fidelity fidelity;
    std::vector<StageModel> stages;
    std::shared_ptr<const Profile> window;            // the maps of a sliding window's own layers; valid while this is
    std::vector<std::shared_ptr<const void>> storage; // what the stages point into

    template <class T> View keep(std::vector<T> values) {
        auto owned = std::make_shared<const std::vector<T>>(std::move(values));
        storage.push_back(owned);
        return *owned;
    }

    // The most values that one stage hands to the next.
    size_t summary_width() const;
    // Throws KVSEQ_ERR_FORMAT unless every part has the size that the geometry implies.
    void check() const;
};

} // namespace kvseq::codec
