// Works out how fast RoPE turns each pair of K's channels, in radians per position, as llama.cpp does.
#pragma once

#include "model/facts.h"
#include "model/gguf_file.h"

namespace kvseq {

constexpr double kDefaultRopeBase = 10000;
constexpr const char *kLongRopeFactors = "rope_factors_long.weight";

// `files` are all of the model's. Of `facts`, this reads all but the frequencies.
std::vector<float> rope_frequencies(const std::vector<GgufFile> &files, const ModelFacts &facts,
                                    const RopeOptions &options);

// For the layers with a sliding window. `facts.frequencies` must be set.
std::vector<float> window_rope_frequencies(const GgufFile &file, const ModelFacts &facts);

} // namespace kvseq
