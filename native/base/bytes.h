// Bounds-checked reading and writing of little-endian bytes and bits.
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

// Borrowed bytes.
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

template <class T> T load(const void *at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
}

template <class T> void put(void *at, T value) { std::memcpy(at, &value, sizeof value); }

inline size_t common_prefix(const Tokens &a, const Tokens &b) {
    return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}
inline Tokens first_of(const Tokens &tokens, size_t count) {
    return {tokens.data(), tokens.data() + std::min(count, tokens.size())};
}

constexpr size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }
constexpr size_t count_of(size_t n, size_t unit) { return (n + unit - 1) / unit; }
constexpr int bit_width(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }
constexpr uint32_t zigzag(int32_t n) { return (static_cast<uint32_t>(n) << 1) ^ static_cast<uint32_t>(n >> 31); }
constexpr int32_t unzigzag(uint32_t n) { return static_cast<int32_t>((n >> 1) ^ (0 - (n & 1))); }

// Thrown by a Reader that runs out of bytes, so that a parser can tell "cut short" from "not mine".
struct Truncated : Error {
    Truncated() : Error(KVSEQ_ERR_FORMAT, "truncated data") {}
};

class Reader {
  public:
    explicit Reader(View view) : view_(view) {}

    size_t offset() const { return at_; }
    size_t left() const { return view_.size - at_; }
    View rest() { return take(left()); }

    View take(uint64_t count, uint64_t item_size = 1) {
        if (item_size && count > left() / item_size) {
            throw Truncated();
        }
        const View part(view_.data + at_, count * item_size);
        at_ += part.size;
        return part;
    }

    template <class T> T get() { return load<T>(take(sizeof(T)).data); }

    template <class T> std::vector<T> array(uint64_t count) {
        const View raw = take(count, sizeof(T));
        std::vector<T> items(count);
        if (count) {
            std::memcpy(items.data(), raw.data, raw.size);
        }
        return items;
    }

    uint64_t varint(uint64_t most = UINT64_MAX) {
        uint64_t value = 0;
        for (int shift = 0;; shift += 7) {
            require_sound(shift < 64, "an overlong number");
            const auto byte = get<uint8_t>();
            value |= uint64_t{byte & 0x7fU} << shift;
            if (byte < 0x80) {
                require_sound(value <= most, "a number is out of range");
                return value;
            }
        }
    }

    View block() { return take(varint()); }

  private:
    View view_;
    size_t at_ = 0;
};

class Writer {
  public:
    Bytes bytes;

    void raw(View view) { bytes.insert(bytes.end(), view.data, view.data + view.size); }

    template <class T> void put(const T &value) {
        static_assert(std::is_trivially_copyable_v<T>);
        const size_t at = bytes.size();
        bytes.resize(at + sizeof value);
        std::memcpy(&bytes[at], &value, sizeof value);
    }

    void varint(uint64_t value) {
        for (; value >= 0x80; value >>= 7) {
            bytes.push_back(static_cast<uint8_t>(value | 0x80));
        }
        bytes.push_back(static_cast<uint8_t>(value));
    }

    void block(View view) {
        varint(view.size);
        raw(view);
    }
};

// Bits fill each byte from its most significant end.
class BitWriter {
  public:
    // `value` must fit in `count` bits, at most 32.
    void bits(uint32_t value, int count) {
        pending_ = pending_ << count | value;
        n_pending_ += count;
        if (n_pending_ >= 32) {
            n_pending_ -= 32;
            out_.put(__builtin_bswap32(static_cast<uint32_t>(pending_ >> n_pending_)));
        }
    }

    static int golomb_length(uint32_t value, int order) { return 2 * bit_width(value + (1U << order)) - 1 - order; }

    void golomb(uint32_t value, int order) {
        const uint32_t biased = value + (1U << order);
        bits(0, bit_width(biased) - 1 - order);
        bits(biased, bit_width(biased));
    }

    Bytes finish() {
        const size_t size = out_.bytes.size() + count_of(n_pending_, 8);
        bits(0, 32 - n_pending_);
        out_.bytes.resize(size);
        return std::move(out_.bytes);
    }

  private:
    Writer out_;
    uint64_t pending_ = 0;
    int n_pending_ = 0;
};

// Reads zeros past the end, so hot loops need no checks; finish() reports the overrun.
class BitReader {
  public:
    explicit BitReader(View view) : view_(view) {}

    // The next 57 bits or more, left-aligned.
    uint64_t peek() const {
        const size_t byte = at_ / 8;
        uint64_t word = 0;
        if (byte + 8 <= view_.size) {
            word = load<uint64_t>(view_.data + byte);
        } else {
            for (size_t i = byte; i < view_.size; ++i) {
                word |= uint64_t{view_.data[i]} << 8 * (i - byte);
            }
        }
        return __builtin_bswap64(word) << at_ % 8;
    }

    void skip(int count) { at_ += count; }

    uint32_t bits(int count) {
        const auto value = static_cast<uint32_t>(peek() >> 32 >> (32 - count));
        skip(count);
        return value;
    }

    uint32_t golomb(int order) {
        const int zeros = 64 - bit_width(peek());
        require_sound(zeros + order < 24, "an overlong code");
        skip(zeros);
        return bits(zeros + order + 1) - (1U << order);
    }

    void finish() const { require_sound(count_of(at_, 8) == view_.size, "a bit stream has the wrong length"); }

  private:
    View view_;
    size_t at_ = 0;
};

// Token ids, each in as many bits as the largest needs.
inline void write_tokens(Writer &out, const Tokens &tokens) {
    uint32_t all = 1;
    for (const int32_t token : tokens) {
        all |= static_cast<uint32_t>(token);
    }
    BitWriter packed;
    for (const int32_t token : tokens) {
        packed.bits(static_cast<uint32_t>(token), bit_width(all));
    }
    out.varint(tokens.size());
    out.varint(bit_width(all));
    out.raw(packed.finish());
}

inline Tokens read_tokens(Reader &in) {
    const uint64_t count = in.varint(UINT32_MAX);
    const int width = static_cast<int>(in.varint(32));
    require_sound(width > 0, "tokens of no width");
    BitReader packed(in.take(count_of(count * width, 8)));
    Tokens tokens(count);
    for (int32_t &token : tokens) {
        token = static_cast<int32_t>(packed.bits(width));
    }
    return tokens;
}

} // namespace kvseq
