// Hashes: 128-bit digests that name content, and 64-bit checksums that detect damage.
#pragma once

#include "base/bytes.h"

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace kvseq {

// A digest of all zeros stands for "none", and converts to false.
struct Digest {
    std::array<uint8_t, 16> bytes{};

    explicit operator bool() const { return *this != Digest{}; }
    bool operator==(const Digest &other) const { return bytes == other.bytes; }
    bool operator!=(const Digest &other) const { return bytes != other.bytes; }
    bool operator<(const Digest &other) const { return bytes < other.bytes; }

    // Returns 32 lower-case hexadecimal digits.
    std::string hex() const;
    // Parses what hex() returns, and returns nothing for any other text.
    static std::optional<Digest> parse(const std::string &hex);
};

// These two are XXH3, which is about as fast as reading memory. They detect accidents, but not deliberate collisions.
Digest digest(View data);
uint64_t checksum(View data);

// Gives the checksum() of all that is added to it.
class Checksummer {
  public:
    Checksummer();
    ~Checksummer();
    Checksummer(const Checksummer &) = delete;
    Checksummer &operator=(const Checksummer &) = delete;

    void add(View data);
    uint64_t result() const;

  private:
    struct State;
    std::unique_ptr<State> state_;
};

// Returns the first half of SHA-256. Use it where a crafted collision could give one user another's data.
Digest secure_digest(View data);

// Returns a digest that no other call returns, in any process.
Digest random_digest();

} // namespace kvseq
