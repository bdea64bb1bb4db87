// The fidelity levels at which KV is stored. docs/levels.md says what each one promises.
#pragma once

#include "base/error.h"

#include <array>
#include <cstdint>
#include <string>

namespace kvseq {

// From `lossless` to `replay`, a greater level is a worse one. An entry serves its own level and every worse one.
// Files hold these numbers, so they must not change.
enum class Level : uint8_t {
    lossless = 0,
    high = 1,
    compact = 2,
    replay = 3, // Only the tokens are stored.
    kl = 4,     // A .kvsq file was compressed for a KL divergence that the user chose.
};

// Returns the name by which users know a level.
inline const char *name_of(Level level) {
    constexpr std::array kNames{"lossless", "high", "compact", "replay", "kl"};
    return kNames.at(static_cast<size_t>(level));
}

// Parses a level that a user may ask for by name, which excludes `kl`. Throws KVSEQ_ERR_ARGUMENT.
inline Level parse_level(const std::string &name) {
    for (const Level level : {Level::lossless, Level::high, Level::compact, Level::replay}) {
        if (name == name_of(level)) {
            return level;
        }
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown level '", name, "': use lossless, high, compact or replay");
}

} // namespace kvseq
