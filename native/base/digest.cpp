#include "base/digest.h"

#include <algorithm>
#include <random>
#include <string_view>

#define XXH_INLINE_ALL
#include <xxhash/xxhash.h>

extern "C" {
#include <sha256/sha256.h>
}

namespace kvseq {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

} // namespace

std::string Digest::hex() const {
    std::string out;
    for (const uint8_t byte : bytes) {
        out += kHexDigits[byte / 16];
        out += kHexDigits[byte % 16];
    }
    return out;
}

std::optional<Digest> Digest::parse(const std::string &hex) {
    Digest out;
    if (hex.size() != 2 * out.bytes.size() || hex.find_first_not_of(kHexDigits) != std::string::npos) {
        return std::nullopt;
    }
    for (size_t i = 0; i < out.bytes.size(); ++i) {
        const size_t high = kHexDigits.find(hex[2 * i]);
        const size_t low = kHexDigits.find(hex[2 * i + 1]);
        out.bytes[i] = static_cast<uint8_t>(16 * high + low);
    }
    return out;
}

Digest digest(View data) {
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(data.data, data.size));
    return load<Digest>(canonical.digest);
}

uint64_t checksum(View data) { return XXH3_64bits(data.data, data.size); }

struct Checksummer::State : XXH3_state_t {};

Checksummer::Checksummer() : state_(std::make_unique<State>()) { XXH3_64bits_reset(state_.get()); }

Checksummer::~Checksummer() = default;

void Checksummer::add(View data) { XXH3_64bits_update(state_.get(), data.data, data.size); }

uint64_t Checksummer::result() const { return XXH3_64bits_digest(state_.get()); }

Digest secure_digest(View data) {
    std::array<unsigned char, SHA256_DIGEST_SIZE> full{};
    sha256_hash(full.data(), data.data, data.size);
    return load<Digest>(full.data());
}

Digest random_digest() {
    std::random_device random;
    std::array<uint32_t, sizeof(Digest) / sizeof(uint32_t)> words{};
    std::generate(words.begin(), words.end(), std::ref(random));
    return load<Digest>(words.data());
}

} // namespace kvseq
