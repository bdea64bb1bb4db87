// The flags that set a chat template's variables.
#pragma once

#include "base/json.h"
#include "cli/arguments.h"

namespace kvseq::cli {

// Returns the variables as an object. --reasoning overrides an enable_thinking in --chat-template-kwargs.
Json template_kwargs(const Arguments &arguments);

} // namespace kvseq::cli
