// How faithful stored KV is. An entry serves its own level and every later one.
#pragma once

#include "base/error.h"

#include <array>
#include <cstdint>

namespace kvseq {

// The numbers are stored. `replay` holds no KV, and `kl` marks a file made for a chosen KL.
enum class Level : uint8_t { lossless, high, compact, replay, kl };

inline const char *name_of(Level level) {
    return std::array{"lossless", "high", "compact", "replay", "kl"}.at(static_cast<size_t>(level));
}

inline Level parse_level(const std::string &name) {
    for (const Level level : {Level::lossless, Level::high, Level::compact, Level::replay}) {
        if (name == name_of(level)) {
            return level;
        }
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown level '", name, "': use lossless, high, compact or replay");
}

} // namespace kvseq
