// The prompt on the command line of `warm` or `cache`: a text, a chat request or a system prompt.
#pragma once

#include "base/json.h"
#include "cli/arguments.h"
#include "cli/request_renderer.h"

#include <optional>
#include <string>

namespace kvseq::cli {

class GivenPrompt {
  public:
    // Reads the prompt, and renders it unless it is a text. A request's cache_salt becomes the namespace in
    // `arguments`.
    explicit GivenPrompt(Arguments &arguments);

    const std::string &text() const { return text_; }
    bool is_request() const { return request_.has_value(); }
    // Returns what find_request_part() does. The prompt must be a request.
    Json part_before_end(size_t n_tokens) const;

  private:
    std::string text_;
    std::optional<Json> request_;
    std::optional<RequestRenderer> renderer_;
};

} // namespace kvseq::cli
