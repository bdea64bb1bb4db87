#include "cli/jinja_template.h"

#include "base/error.h"

#include <jinja/caps.h>
#include <jinja/lexer.h>
#include <jinja/parser.h>
#include <jinja/runtime.h>
#include <json.h>

namespace kvseq::cli {
namespace {

// Converts a value whose strings the engine then tracks as input.
jinja::value to_input_value(const Json &value) {
    return jinja::value_from_json(common_json::parse(dump(value)), /*mark_input=*/true);
}

// Converts a value whose strings count as the template's own, and so may spell control tokens.
jinja::value to_markup_value(const Json &value) {
    return jinja::value_from_json(common_json::parse(dump(value)), /*mark_input=*/false);
}

jinja::value to_message_list(const Json &messages) {
    auto list = jinja::mk_val<jinja::value_array>();
    for (const Json &message : messages) {
        auto object = jinja::mk_val<jinja::value_object>();
        for (const auto &field : message.items()) {
            if (field.key() == "role") {
                // A template may build a control token from the role.
                object->insert(field.key(), to_markup_value(field.value()));
            } else {
                object->insert(field.key(), to_input_value(field.value()));
            }
        }
        list->push_back(object);
    }
    return list;
}

void set_kwargs(jinja::context &context, const Json &kwargs) {
    // Templates have several names for each of these two settings, and the engine knows them.
    const Json &preserve_reasoning = kwargs.at("preserve_reasoning");
    if (preserve_reasoning.is_boolean()) {
        jinja::caps_apply_preserve_reasoning(context, preserve_reasoning.get<bool>());
    }
    const Json reasoning_effort = kwargs.value("reasoning_effort", Json());
    if (reasoning_effort.is_string()) {
        jinja::caps_apply_reasoning_effort(context, reasoning_effort.get<std::string>());
    }

    for (const auto &variable : kwargs.items()) {
        context.set_val(variable.key(), to_input_value(variable.value()));
    }
}

} // namespace

JinjaTemplate::JinjaTemplate(const std::string &source) {
    const jinja::lexer_result lexed = jinja::lexer().tokenize(source);
    source_ = lexed.source;
    program_ = std::make_shared<jinja::program>(jinja::parse_from_tokens(lexed));
}

std::vector<RenderedPart> JinjaTemplate::render(const Variables &variables) const {
    jinja::context context(source_);
    set_kwargs(context, variables.kwargs); // These come first, so that they cannot replace the variables below.
    context.set_val("bos_token", to_markup_value(variables.bos_token));
    context.set_val("eos_token", to_markup_value(variables.eos_token));
    context.set_val("add_generation_prompt", to_markup_value(variables.add_generation_prompt));
    context.set_val("messages", to_message_list(variables.messages));

    const jinja::string output =
        jinja::runtime::gather_string_parts(jinja::runtime(context).execute(*program_))->as_string();
    std::vector<RenderedPart> parts;
    parts.reserve(output.parts.size());
    for (const jinja::string_part &part : output.parts) {
        parts.push_back({part.val, part.is_input});
    }
    return parts;
}

} // namespace kvseq::cli

// The engine asserts through ggml_abort(), which the build renames to this function. So a failed assertion is an error
// that the command reports, and not a crash.
extern "C" [[noreturn]] void ggml_abort_in_template(const char *file, int line, const char * /*format*/, ...) {
    kvseq::fail(KVSEQ_ERR_INTERNAL, "an assertion failed at ", file, ":", line);
}
