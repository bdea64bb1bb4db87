// Renders a chat template with llama.cpp's Jinja engine.
#pragma once

#include "base/json.h"

#include <memory>
#include <string>
#include <vector>

namespace jinja {
struct program;
} // namespace jinja

namespace kvseq::cli {

// A stretch of a template's output.
struct RenderedPart {
    std::string text;
    bool is_input = false; // whether the text came from a message or a variable, and not from the template itself
};

// Both the constructor and render() throw the engine's own exceptions, which derive from std::exception.
class JinjaTemplate {
  public:
    struct Variables {
        Json messages;
        Json kwargs; // an object of further variables, which must have "preserve_reasoning"
        std::string bos_token;
        std::string eos_token;
        bool add_generation_prompt = true;
    };

    explicit JinjaTemplate(const std::string &source);

    std::vector<RenderedPart> render(const Variables &variables) const;

  private:
    std::string source_; // The engine quotes it in errors.
    std::shared_ptr<const jinja::program> program_;
};

} // namespace kvseq::cli
