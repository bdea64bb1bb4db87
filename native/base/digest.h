// 128-bit names for content.
#pragma once

#include "base/bytes.h"

#include <array>
#include <optional>

namespace kvseq {

struct Digest {
    std::array<uint8_t, 16> bytes{};

    explicit operator bool() const { return *this != Digest{}; }
    bool operator==(const Digest &other) const { return bytes == other.bytes; }
    bool operator!=(const Digest &other) const { return bytes != other.bytes; }
    bool operator<(const Digest &other) const { return bytes < other.bytes; }

    std::string hex() const;
    static std::optional<Digest> parse(const std::string &hex);
};

// XXH3: as fast as memory, and proof against accidents only.
Digest digest(View data);
uint64_t checksum(View data);

// The first half of SHA-256, for names that keep users apart.
Digest secure_digest(View data);

} // namespace kvseq
