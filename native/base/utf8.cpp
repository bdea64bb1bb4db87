#include "base/utf8.h"

#include <array>
#include <cstdint>
#include <cstdio>
#include <optional>

namespace kvseq {
namespace {

constexpr uint32_t kMaxCodePoint = 0x10ffff;

struct CodePoint {
    uint32_t value = 0;
    size_t n_bytes = 0;
};

// Returns the length of the multi-byte sequence that starts with `lead`, or 0 if none does.
size_t sequence_length(uint8_t lead) {
    if ((lead & 0b1110'0000) == 0b1100'0000) {
        return 2;
    }
    if ((lead & 0b1111'0000) == 0b1110'0000) {
        return 3;
    }
    if ((lead & 0b1111'1000) == 0b1111'0000) {
        return 4;
    }
    return 0;
}

// Decodes the character that starts at `offset`. Returns nothing if the bytes there are not valid UTF-8.
std::optional<CodePoint> decode_at(const std::string &text, size_t offset) {
    const auto lead = static_cast<uint8_t>(text[offset]);
    if (lead < 0x80) {
        return CodePoint{lead, 1};
    }
    const size_t n_bytes = sequence_length(lead);
    if (n_bytes == 0 || offset + n_bytes > text.size()) {
        return std::nullopt;
    }

    uint32_t value = lead & (0b0111'1111U >> n_bytes);
    for (size_t i = 1; i < n_bytes; ++i) {
        const auto byte = static_cast<uint8_t>(text[offset + i]);
        const bool is_continuation = (byte & 0b1100'0000) == 0b1000'0000;
        if (!is_continuation) {
            return std::nullopt;
        }
        value = (value << 6) | (byte & 0b0011'1111);
    }

    constexpr std::array<uint32_t, 5> kMinValueByLength{0, 0, 0x80, 0x800, 0x10000};
    const bool is_overlong = value < kMinValueByLength[n_bytes];
    const bool is_surrogate = value >= 0xd800 && value <= 0xdfff;
    if (is_overlong || is_surrogate || value > kMaxCodePoint) {
        return std::nullopt;
    }
    return CodePoint{value, n_bytes};
}

bool can_control_terminal(uint32_t value) {
    const bool is_control = value < 0x20 || (value >= 0x7f && value <= 0x9f);
    const bool is_line_separator = value == 0x2028 || value == 0x2029;
    const bool changes_direction = (value >= 0x202a && value <= 0x202e) || (value >= 0x2066 && value <= 0x2069);
    return is_control || is_line_separator || changes_direction;
}

std::string escape_byte(uint8_t byte) {
    std::array<char, sizeof "\\xff"> escape{};
    std::snprintf(escape.data(), escape.size(), "\\x%02x", byte);
    return escape.data();
}

std::string escape_character(uint32_t value) {
    switch (value) {
    case '\n':
        return "\\n";
    case '\r':
        return "\\r";
    case '\t':
        return "\\t";
    default:
        std::array<char, sizeof "\\uffffffff"> escape{};
        std::snprintf(escape.data(), escape.size(), "\\u%04x", value);
        return escape.data();
    }
}

} // namespace

size_t valid_utf8_prefix(const std::string &text) {
    size_t offset = 0;
    while (offset < text.size()) {
        const std::optional<CodePoint> character = decode_at(text, offset);
        if (!character) {
            break;
        }
        offset += character->n_bytes;
    }
    return offset;
}

std::string printable(const std::string &text) {
    std::string out;
    size_t offset = 0;
    while (offset < text.size()) {
        const std::optional<CodePoint> character = decode_at(text, offset);
        if (!character) {
            out += escape_byte(static_cast<uint8_t>(text[offset]));
            ++offset;
            continue;
        }
        if (can_control_terminal(character->value)) {
            out += escape_character(character->value);
        } else {
            out.append(text, offset, character->n_bytes);
        }
        offset += character->n_bytes;
    }
    return out;
}

} // namespace kvseq
