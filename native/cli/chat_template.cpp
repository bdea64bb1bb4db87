#include "cli/chat_template.h"

#include <jinja/lexer.h>
#include <jinja/parser.h>
#include <jinja/runtime.h>
#include <json.h>

namespace kvseq::cli {
namespace {

using host::api;

constexpr const char *kChatMl =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n";

std::vector<jinja::string_part> render(const host::Model &model, const Json &messages) {
    const char *own = api().llama_model_chat_template(model.get(), nullptr);
    const jinja::lexer_result lexed = jinja::lexer().tokenize(own ? own : kChatMl);
    const jinja::program program = jinja::parse_from_tokens(lexed);
    jinja::context context(lexed.source);
    const Json trusted{{"bos_token", model.piece(api().llama_vocab_bos(model.vocabulary()), true)},
                       {"eos_token", model.piece(api().llama_vocab_eos(model.vocabulary()), true)},
                       {"add_generation_prompt", true}};
    jinja::global_from_json(context, common_json::parse(dump(trusted)), false);
    auto list = jinja::mk_val<jinja::value_array>();
    for (const Json &message : messages) {
        auto object = jinja::mk_val<jinja::value_object>();
        object->insert("role", jinja::value_from_json(common_json::parse(dump(message.at("role"))), false));
        object->insert("content", jinja::value_from_json(common_json::parse(dump(message.at("content"))), true));
        list->push_back(object);
    }
    context.set_val("messages", list);
    return jinja::runtime::gather_string_parts(jinja::runtime(context).execute(program))->as_string().parts;
}

} // namespace

Tokens chat_prompt(const host::Model &model, const Json &messages) {
    std::vector<jinja::string_part> parts;
    try {
        parts = render(model, messages);
    } catch (const std::exception &error) {
        fail(KVSEQ_ERR_MODEL, "the model's chat template failed: ", error.what());
    }
    // Text is tokenized in one piece, as other front ends do, except around a message that needs protecting.
    Tokens tokens;
    std::string pending;
    const auto append = [&](const std::string &text, bool markup) {
        const Tokens more = model.tokenize(text, false, markup);
        tokens.insert(tokens.end(), more.begin(), more.end());
    };
    for (const jinja::string_part &part : parts) {
        if (part.is_input && model.tokenize(part.val, false, true) != model.tokenize(part.val, false, false)) {
            append(std::exchange(pending, {}), true);
            append(part.val, false);
        } else {
            pending += part.val;
        }
    }
    append(pending, true);
    const llama_token opening = api().llama_vocab_bos(model.vocabulary());
    if (api().llama_vocab_get_add_bos(model.vocabulary()) && (tokens.empty() || tokens[0] != opening)) {
        tokens.insert(tokens.begin(), opening);
    }
    return tokens;
}

} // namespace kvseq::cli

// The template engine asserts through ggml, which is not linked. A failed assertion becomes our error.
extern "C" [[noreturn]] void ggml_abort_in_template(const char *file, int line, const char *, ...) {
    kvseq::fail(KVSEQ_ERR_INTERNAL, "an assertion failed at ", file, ":", line);
}
