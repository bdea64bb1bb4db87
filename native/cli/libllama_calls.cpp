// llama.cpp's chat code, which cmake/chat.cmake compiles into the command, calls these functions of libllama. The
// command does not link that library, so they pass each call on to the copy that it binds at run time.
#include "llama/binding.h"

using kvseq::libllama;

const char *llama_model_chat_template(const llama_model *model, const char *name) {
    return libllama().llama_model_chat_template(model, name);
}

const llama_vocab *llama_model_get_vocab(const llama_model *model) { return libllama().llama_model_get_vocab(model); }

int32_t llama_chat_apply_template(const char *source, const llama_chat_message *messages, size_t n_messages,
                                  bool add_generation_prompt, char *text, int32_t size) {
    return libllama().llama_chat_apply_template(source, messages, n_messages, add_generation_prompt, text, size);
}

int32_t llama_token_to_piece(const llama_vocab *vocabulary, llama_token token, char *text, int32_t size, int32_t lstrip,
                             bool special) {
    return libllama().llama_token_to_piece(vocabulary, token, text, size, lstrip, special);
}

llama_token llama_vocab_bos(const llama_vocab *vocabulary) { return libllama().llama_vocab_bos(vocabulary); }
llama_token llama_vocab_eos(const llama_vocab *vocabulary) { return libllama().llama_vocab_eos(vocabulary); }
bool llama_vocab_get_add_bos(const llama_vocab *vocabulary) { return libllama().llama_vocab_get_add_bos(vocabulary); }
bool llama_vocab_get_add_eos(const llama_vocab *vocabulary) { return libllama().llama_vocab_get_add_eos(vocabulary); }
int32_t llama_vocab_n_tokens(const llama_vocab *vocabulary) { return libllama().llama_vocab_n_tokens(vocabulary); }

llama_token_attr llama_vocab_get_attr(const llama_vocab *vocabulary, llama_token token) {
    return libllama().llama_vocab_get_attr(vocabulary, token);
}

const char *llama_vocab_get_text(const llama_vocab *vocabulary, llama_token token) {
    return libllama().llama_vocab_get_text(vocabulary, token);
}

int32_t llama_model_meta_arr_n(const llama_model *model, const char *key) {
    return libllama().llama_model_meta_arr_n(model, key);
}

const char *llama_model_meta_arr_str(const llama_model *model, const char *key, int32_t index) {
    return libllama().llama_model_meta_arr_str(model, key, index);
}
