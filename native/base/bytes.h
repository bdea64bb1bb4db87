// The building blocks of kvseq's formats: little-endian values, varints, bit streams and token lists. Every read is
// checked against the end of its input. docs/format.md specifies the encodings.
#pragma once

#include "base/error.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "kvseq's formats are read in place, as little-endian");

namespace kvseq {

using Bytes = std::vector<uint8_t>;
using Tokens = std::vector<int32_t>;

// A range of bytes that something else owns.
struct View {
    const uint8_t *data = nullptr;
    size_t size = 0;

    View() = default;
    View(const void *start, size_t length) : data(static_cast<const uint8_t *>(start)), size(length) {}
    View(const std::string &text) : View(text.data(), text.size()) {}
    template <class T> View(const std::vector<T> &items) : View(items.data(), items.size() * sizeof(T)) {}

    Bytes copy() const { return {data, data + size}; }
    std::string text() const { return {data, data + size}; }
};

// Reads a value from an address that need not be aligned.
template <class T> T load(const void *at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

// Writes a value to an address that need not be aligned.
template <class T> void put(void *at, T value) { std::memcpy(at, &value, sizeof value); }

// Returns how many leading tokens `a` and `b` share.
inline size_t common_prefix(const Tokens &a, const Tokens &b) {
    return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

// Returns the first `count` tokens, or all of them if there are fewer.
inline Tokens prefix_of(const Tokens &tokens, size_t count) {
    return {tokens.data(), tokens.data() + std::min(count, tokens.size())};
}

// Divides `n` by `unit`, rounding up.
constexpr size_t ceil_div(size_t n, size_t unit) { return (n + unit - 1) / unit; }

// Returns the smallest multiple of `unit` that is at least `n`.
constexpr size_t round_up(size_t n, size_t unit) { return ceil_div(n, unit) * unit; }

// Returns how many bits `n` needs, as C++20's std::bit_width does.
constexpr int bit_width(uint64_t n) { return n == 0 ? 0 : 64 - __builtin_clzll(n); }

// Zigzag coding maps 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., so that small magnitudes get small codes.
constexpr uint32_t zigzag(int32_t n) { return (static_cast<uint32_t>(n) << 1) ^ static_cast<uint32_t>(n >> 31); }
constexpr int32_t unzigzag(uint32_t n) { return static_cast<int32_t>((n >> 1) ^ (0 - (n & 1))); }

// The input ended too soon. This has its own type so that a parser can tell a cut-off file from one of another format.
struct Truncated : Error {
    Truncated() : Error(KVSEQ_ERR_FORMAT, "truncated data") {}
};

// A varint is LEB128: seven bits in each byte, the lowest first, with the top bit set in every byte but the last.
constexpr int kVarintBitsPerByte = 7;
constexpr uint8_t kVarintContinues = 0x80;

// Reads bytes from front to back. Every method throws Truncated rather than read past the end. The views that a
// Reader returns point into its input.
class Reader {
  public:
    explicit Reader(View view) : view_(view) {}

    size_t offset() const { return offset_; }
    size_t left() const { return view_.size - offset_; }

    // Consumes all the bytes that are left.
    View rest() { return take(left()); }

    // Consumes `count` items of `item_size` bytes. Both numbers may come from untrusted input.
    View take(uint64_t count, uint64_t item_size = 1) {
        // The test divides, because the product could overflow.
        if (item_size != 0 && count > left() / item_size) {
            throw Truncated();
        }
        const View taken(view_.data + offset_, count * item_size);
        offset_ += taken.size;
        return taken;
    }

    template <class T> T get() { return load<T>(take(sizeof(T)).data); }

    // Copies `count` values. It allocates nothing unless the input really holds that many.
    template <class T> std::vector<T> array(uint64_t count) {
        const View raw = take(count, sizeof(T));
        std::vector<T> items(count);
        if (count > 0) {
            std::memcpy(items.data(), raw.data, raw.size);
        }
        return items;
    }

    // Reads a varint. Throws KVSEQ_ERR_FORMAT if it exceeds `max_value`.
    uint64_t varint(uint64_t max_value = UINT64_MAX) {
        uint64_t value = 0;
        for (int shift = 0;; shift += kVarintBitsPerByte) {
            require_valid(shift < 64, "a number has too many bytes");
            const auto byte = get<uint8_t>();
            const uint64_t low_bits = byte % kVarintContinues;
            value |= low_bits << shift;
            if (byte < kVarintContinues) {
                require_valid(value <= max_value, "a number is out of range");
                return value;
            }
        }
    }

    // Reads a varint, and then consumes that many bytes.
    View block() { return take(varint()); }

  private:
    View view_;
    size_t offset_ = 0;
};

// Appends to `bytes` what a Reader reads.
class Writer {
  public:
    Bytes bytes;

    void raw(View view) { bytes.insert(bytes.end(), view.data, view.data + view.size); }

    template <class T> void put(const T &value) {
        static_assert(std::is_trivially_copyable_v<T>);
        const size_t offset = bytes.size();
        bytes.resize(offset + sizeof value);
        std::memcpy(&bytes[offset], &value, sizeof value);
    }

    void varint(uint64_t value) {
        while (value >= kVarintContinues) {
            bytes.push_back(static_cast<uint8_t>(value | kVarintContinues));
            value >>= kVarintBitsPerByte;
        }
        bytes.push_back(static_cast<uint8_t>(value));
    }

    // Writes the size of `view` as a varint, and then its bytes.
    void block(View view) {
        varint(view.size);
        raw(view);
    }
};

// Writes a bit stream. Bits fill each byte from its most significant end.
class BitWriter {
  public:
    // Writes `value` in `count` bits. It must fit in them, and `count` must be at most 32.
    void bits(uint32_t value, int count) {
        pending_ = (pending_ << count) | value;
        n_pending_ += count;
        if (n_pending_ >= 32) {
            n_pending_ -= 32;
            const auto oldest_word = static_cast<uint32_t>(pending_ >> n_pending_);
            out_.put(__builtin_bswap32(oldest_word));
        }
    }

    // Returns how many bits golomb() writes for `value`.
    static int golomb_length(uint32_t value, int order) { return 2 * bit_width(value + (1U << order)) - 1 - order; }

    // Writes the exponential Golomb code of `value`.
    void golomb(uint32_t value, int order) {
        const uint32_t biased = value + (1U << order);
        const int width = bit_width(biased);
        bits(0, width - 1 - order);
        bits(biased, width);
    }

    // Pads the last byte with zeros, and returns the stream. The writer cannot be used afterwards.
    Bytes finish() {
        const size_t size = out_.bytes.size() + ceil_div(n_pending_, 8);
        bits(0, 32 - n_pending_); // This flushes a whole word, whose unused bytes are then dropped.
        out_.bytes.resize(size);
        return std::move(out_.bytes);
    }

  private:
    Writer out_;
    uint64_t pending_ = 0; // Its lowest `n_pending_` bits have not been written yet.
    int n_pending_ = 0;
};

// Reads what a BitWriter wrote. Past the end of its input it reads zeros, so that hot loops need no bounds checks.
// Call finish() to learn whether that happened.
class BitReader {
  public:
    explicit BitReader(View view) : view_(view) {}

    // Returns at least the next 57 bits, with the first in the most significant place, and does not consume them.
    uint64_t peek() const {
        const size_t first_byte = bit_offset_ / 8;
        uint64_t word = 0;
        if (first_byte + sizeof word <= view_.size) {
            word = load<uint64_t>(view_.data + first_byte);
        } else {
            for (size_t i = first_byte; i < view_.size; ++i) {
                word |= uint64_t{view_.data[i]} << (8 * (i - first_byte));
            }
        }
        return __builtin_bswap64(word) << (bit_offset_ % 8);
    }

    void skip(int count) { bit_offset_ += count; }

    // Reads a value of `count` bits, from 0 to 32.
    uint32_t bits(int count) {
        // The shift has two steps because one shift by 64, for a count of 0, would be undefined.
        const uint64_t next_word = peek() >> 32;
        const auto value = static_cast<uint32_t>(next_word >> (32 - count));
        skip(count);
        return value;
    }

    // Reads an exponential Golomb code. Throws KVSEQ_ERR_FORMAT if it is longer than any that the formats allow.
    uint32_t golomb(int order) {
        const int n_zeros = 64 - bit_width(peek());
        const int width = n_zeros + order + 1;
        require_valid(width <= kMaxGolombWidth, "a Golomb code is too long");
        skip(n_zeros);
        return bits(width) - (1U << order);
    }

    // Throws KVSEQ_ERR_FORMAT unless the bits that were read end in the input's last byte.
    void finish() const { require_valid(ceil_div(bit_offset_, 8) == view_.size, "a bit stream has the wrong length"); }

  private:
    static constexpr int kMaxGolombWidth = 24; // in bits, after the leading zeros

    View view_;
    size_t bit_offset_ = 0;
};

// Writes a list of token ids, each in as many bits as the largest needs.
void write_tokens(Writer &out, const Tokens &tokens);

// Reads what write_tokens() wrote. Throws KVSEQ_ERR_FORMAT.
Tokens read_tokens(Reader &in);

} // namespace kvseq
