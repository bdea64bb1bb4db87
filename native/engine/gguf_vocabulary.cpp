#include "engine/gguf_vocabulary.h"

#include "model/gguf_file.h"

#include <algorithm>
#include <array>

namespace kvseq {
namespace {

// Many files name only the token that ends a document, so the common chat templates' are known by their text.
bool is_end_of_message_markup(const std::string &piece) {
    static constexpr std::array kMarkup{"<|im_end|>", "<|eot_id|>", "<|eom_id|>",    "<|end|>",
                                        "<|return|>", "<|call|>",   "<end_of_turn>", "<turn|>"};
    return std::find(kMarkup.begin(), kMarkup.end(), piece) != kMarkup.end();
}

} // namespace

GgufVocabulary::GgufVocabulary(const Path &model) {
    const GgufFile file(model, KVSEQ_ERR_MODEL);
    pieces_ = file.texts("tokenizer.ggml.tokens");
    types_ = file.integers("tokenizer.ggml.token_type");
    if (pieces_.empty()) {
        fail(KVSEQ_ERR_MODEL, model.string(), " has no vocabulary");
    }
    for (const char *name : {"eos", "eot", "eom"}) {
        const double id = file.number(join("tokenizer.ggml.", name, "_token_id"), /*otherwise=*/-1);
        if (id >= 0 && id < static_cast<double>(size())) {
            end_tokens_.insert(static_cast<int32_t>(id));
        }
    }
    for (size_t token = 0; token < size(); ++token) {
        if (is_end_of_message_markup(pieces_[token])) {
            end_tokens_.insert(static_cast<int32_t>(token));
        }
    }
}

Tokens GgufVocabulary::tokenize(const std::string & /*text*/) const {
    fail(KVSEQ_ERR_LLAMA, "tokenizing text needs libllama");
}

std::string GgufVocabulary::piece(int32_t token) const {
    return token >= 0 && static_cast<size_t>(token) < size() ? pieces_[token] : "";
}

std::string GgufVocabulary::visible_piece(int32_t token) const {
    constexpr int32_t kNormal = 1;
    return token >= 0 && static_cast<size_t>(token) < types_.size() && types_[token] == kNormal ? piece(token) : "";
}

} // namespace kvseq
