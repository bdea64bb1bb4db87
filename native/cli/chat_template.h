#pragma once

#include "host/json.h"
#include "host/runner.h"

namespace kvseq::cli {

// The tokens of a conversation up to the assistant's next reply, by the model's own Jinja template, or
// ChatML if it has none. A message that spells a control token stays text.
Tokens chat_prompt(const host::Model &model, const Json &messages);

} // namespace kvseq::cli
