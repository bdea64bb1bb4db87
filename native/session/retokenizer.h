// The policy behind kvseq_retokenize(): where to look for a prompt's text, and for how long.
#pragma once

#include "cache/retokenize.h"
#include "session/scopes.h"
#include "session/services.h"

namespace kvseq {

class Retokenizer {
  public:
    // A failure is a miss, which leaves the prompt as it is. The lookup that follows will warn of it.
    Tokens retokenize(const Tokens &prompt, const Scope &scope, SessionServices &services);

  private:
    std::shared_ptr<const TokenTexts> texts_; // made when it is first needed
};

} // namespace kvseq
