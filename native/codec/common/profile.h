// A profile: what calibration learns about a model. model/profile_file.h reads and writes profiles.
#pragma once

#include "base/digest.h"
#include "codec/common/geometry.h"
#include "codec/common/payload.h"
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

// A stage's values are put in order in groups of this many.
constexpr size_t kOrderGroup = 16;

// The linear maps of one stage. A token's vector there, of D values, is
//
//     mean + basis * x,   where x is [direct; joint], with its groups back in the heads' order,
//
//     [predicted; memory] = mix * the summary of the stage before,
//     joint               = predicted + axes * the first J values of y,
//     summary             = summary_scale * [joint; memory], rounded to 7 bits,
//     direct              = direct_mix * summary + the other values of y.
//
// Only y is coded. Squared error in x approximates KL.
//
// The J joint values are those that vary most, whichever heads they belong to. The direct ones are too small to repay
// the two square products. In version 1, every value is joint.
struct StageModel {
    enum Part : uint8_t {
        mean,        // f32[D]
        basis,       // an 8-bit matrix for each head, one after another; lower-triangular in version 1
        basis_scale, // f32[D], by output
        order,       // i32[D / kOrderGroup]: the place of each group of x in the heads' order; empty in version 1
        mix,         // a 7-bit matrix, which the first stage lacks
        mix_scale,   // f32[J + memory], by output
        axes,        // an 8-bit matrix, J by J
        axis_scale,  // f32[J], by input
        taps,        // i8[kMatchKinds][kTaps][D]
        importance,  // f32, which only an encoder reads: see lossy/encoder/importance.h; empty in version 1
        // These may be empty, and always are in version 1.
        summary_scale, // f32[J + memory]; as if all 1
        direct_mix,    // a 7-bit matrix from the summary to the D - J direct values; as if all 0
        direct_scale,  // f32[D - J], by output
        // The rest are empty unless the profile also predicts from H values of a draft model's KV.
        draft_norm,  // f32[2][H]: the mean and the inverse standard deviation of each of those values
        draft_mix,   // a 7-bit matrix from those values to J outputs, which are added to `predicted`
        draft_scale, // f32[J], by output
        n_parts
    };
    // The names of the parts' tensors in a profile's file.
    static constexpr std::array<const char *, n_parts> kNames{
        "mean", "basis",      "basis_scale",   "order",      "mix",          "mix_scale",  "axes",      "axis_scale",
        "taps", "importance", "summary_scale", "direct_mix", "direct_scale", "draft_norm", "draft_mix", "draft_scale"};
    static constexpr bool is_float(size_t part) {
        return part != basis && part != order && part != mix && part != axes && part != taps && part != direct_mix &&
               part != draft_mix;
    }
    // The number of weights in `importance`.
    static constexpr size_t importance_size(size_t width) { return width + width / kOrderGroup + 2; }

    std::array<View, n_parts> parts;
    // Where large products run, or null for the CPU. Profile::storage keeps the device alive.
    kernels::Device *device = nullptr;

    const float *floats(Part part) const { return reinterpret_cast<const float *>(parts[part].data); }
    const int8_t *bytes(Part part) const { return reinterpret_cast<const int8_t *>(parts[part].data); }

    size_t joint_width() const { return parts[axis_scale].size / sizeof(float); }
    size_t summary_width() const { return std::max(joint_width(), mix_weights().outputs); }
    // Where the group that starts at that column of x starts in the heads' order.
    size_t column_in_heads(size_t column) const {
        if (parts[order].size == 0) {
            return column;
        }
        return kOrderGroup * load<uint32_t>(parts[order].data + column / kOrderGroup * sizeof(uint32_t));
    }

    // The matrices, as the kernels take them. `slice` is this stage's.
    kernels::WeightsI7 mix_weights() const;
    kernels::WeightsI7 direct_weights() const;
    kernels::WeightsI8 axis_weights() const;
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

constexpr uint32_t kNewestProfileVersion = 2;

struct Profile {
    uint32_t version = kNewestProfileVersion;
    Digest id;  // the digest of the profile's file
    Digest key; // the weights and settings that `fidelity` was measured with
    std::string model_name;
    Geometry geometry;
    Geometry draft;       // the draft model's, which has no layers unless the profile predicts from one
    uint32_t n_sinks = 0; // how many leading positions the encoder keeps exactly
    Fidelity fidelity;
    // True if it was fitted on stored prompts, and so may reveal something of them.
    bool is_private = false;
    // For a profile that was fitted automatically, the bits per value that `high` took in its check. Otherwise 0.
    float automatic_bits = 0;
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

    bool is_automatic() const { return automatic_bits > 0; }
    Method method() const { return version == 1 ? Method::calibrated_v1 : Method::calibrated; }
    // The number of values in the largest summary that a stage hands to the next.
    size_t summary_width() const;
    // Throws KVSEQ_ERR_FORMAT unless every part has the size that the geometry implies.
    void check() const;
};

// Finds a profile by its id. Throws KVSEQ_ERR_PROFILE if there is no such profile.
using ProfileSource = std::function<std::shared_ptr<const Profile>(const Digest &)>;

} // namespace kvseq::codec
