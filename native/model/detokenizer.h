// Turns tokens into text, by the vocabulary in a GGUF file. Unlike a Tokenizer, this needs no libllama.
#pragma once

#include "base/bytes.h"
#include "base/files.h"

#include <string>
#include <vector>

namespace kvseq {

class Detokenizer {
  public:
    // Throws KVSEQ_ERR_MODEL if the file is no GGUF, or lists no tokens.
    explicit Detokenizer(const Path &model);

    // The text of tokens[first, last), or of as many of those as there are. Control tokens are spelled out, and media
    // read "[media]". A token may hold part of a character, so the result need not be UTF-8.
    std::string text(const Tokens &tokens, size_t first = 0, size_t last = SIZE_MAX) const;

  private:
    enum class Encoding : uint8_t { sentencepiece, byte_level, rwkv };

    std::string piece(size_t token) const;

    std::vector<std::string> encoded_;
    std::vector<int32_t> types_;
    Encoding encoding_ = Encoding::sentencepiece;
};

} // namespace kvseq
