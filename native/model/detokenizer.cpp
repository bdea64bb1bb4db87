#include "model/detokenizer.h"

#include "base/error.h"
#include "model/gguf_file.h"

#include <algorithm>
#include <cstdlib>

namespace kvseq {
namespace {

// Two of the values of tokenizer.ggml.token_type. Tokens of the other types are stored as plain text.
constexpr int32_t kNormalTokenType = 1;
constexpr int32_t kByteTokenType = 6;

// The byte whose two hexadecimal digits are at `at`.
char hex_byte_at(const std::string &text, size_t at) {
    return static_cast<char>(std::strtol(text.substr(std::min(at, text.size()), 2).c_str(), nullptr, 16));
}

std::string decode_sentencepiece(std::string text) {
    const std::string space = "\u2581";
    for (size_t at = text.find(space); at != std::string::npos; at = text.find(space, at)) {
        text.replace(at, space.size(), " ");
    }
    return text;
}

// GPT-2 writes a visible Latin-1 byte as that character, and the other bytes, in their order, as U+0100 and up.
char byte_of_character(uint32_t code) {
    constexpr uint32_t kFirstStandIn = 0x100;
    constexpr uint32_t kUpToSpace = 0x21;  // bytes 00 to 20
    constexpr uint32_t kFromDelete = 0x22; // bytes 7F to A0
    constexpr uint32_t kDelete = 0x7f;
    constexpr uint32_t kSoftHyphen = 0xad;
    if (code < kFirstStandIn) {
        return static_cast<char>(code);
    }
    const uint32_t rank = code - kFirstStandIn;
    if (rank < kUpToSpace) {
        return static_cast<char>(rank);
    }
    return static_cast<char>(rank < kUpToSpace + kFromDelete ? kDelete + rank - kUpToSpace : kSoftHyphen);
}

std::string decode_byte_level(const std::string &text) {
    std::string bytes;
    for (size_t at = 0; at < text.size(); ++at) {
        const auto lead = static_cast<uint8_t>(text[at]);
        const bool starts_two_bytes = (lead & 0xe0) == 0xc0 && at + 1 < text.size();
        if (starts_two_bytes) {
            ++at;
            bytes += byte_of_character((lead & 0x1f) << 6 | (text[at] & 0x3f));
        } else {
            bytes += text[at];
        }
    }
    return bytes;
}

// RWKV writes a token as the inside of a Python bytes literal.
std::string decode_rwkv(const std::string &text) {
    std::string bytes;
    for (size_t at = 0; at < text.size(); ++at) {
        if (text[at] != '\\' || at + 1 == text.size()) {
            bytes += text[at];
            continue;
        }
        ++at;
        const size_t control = std::string("tnr").find(text[at]);
        if (text[at] == 'x') {
            bytes += hex_byte_at(text, at + 1);
            at += 2;
        } else {
            bytes += control == std::string::npos ? text[at] : "\t\n\r"[control];
        }
    }
    return bytes;
}

} // namespace

Detokenizer::Detokenizer(const Path &model) {
    const GgufFile file(model, KVSEQ_ERR_MODEL);
    encoded_ = file.texts("tokenizer.ggml.tokens");
    if (encoded_.empty()) {
        fail(KVSEQ_ERR_MODEL, model.string(), " lists no tokens");
    }
    types_ = file.integers("tokenizer.ggml.token_type");
    types_.resize(encoded_.size(), kNormalTokenType);

    // Some vocabularies are called "gpt2", and are written as SentencePiece's are. They lack GPT-2's token for a space.
    const std::string kind = file.text("tokenizer.ggml.model");
    if (kind == "gpt2" && std::find(encoded_.begin(), encoded_.end(), "\u0120") != encoded_.end()) {
        encoding_ = Encoding::byte_level;
    } else if (kind == "rwkv") {
        encoding_ = Encoding::rwkv;
    }
}

std::string Detokenizer::text(const Tokens &tokens, size_t first, size_t last) const {
    std::string joined;
    for (size_t i = first; i < std::min(last, tokens.size()); ++i) {
        if (tokens[i] >= 0) {
            joined += piece(tokens[i]);
        } else if (i == first || tokens[i - 1] >= 0) {
            joined += "[media]";
        }
    }
    return joined;
}

std::string Detokenizer::piece(size_t token) const {
    if (token >= encoded_.size()) {
        return {};
    }
    const std::string &encoded = encoded_[token];
    if (types_[token] == kByteTokenType) {
        return {hex_byte_at(encoded, std::string("<0x").size())};
    }
    if (types_[token] != kNormalTokenType) {
        return encoded;
    }
    if (encoding_ == Encoding::byte_level) {
        return decode_byte_level(encoded);
    }
    return encoding_ == Encoding::rwkv ? decode_rwkv(encoded) : decode_sentencepiece(encoded);
}

} // namespace kvseq
