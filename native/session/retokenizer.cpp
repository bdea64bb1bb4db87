#include "session/retokenizer.h"

namespace kvseq {

Tokens Retokenizer::retokenize(const Tokens &prompt, const Scope &scope, SessionServices &services) {
    if (!texts_) {
        texts_ = std::make_shared<const TokenTexts>(*services.tokenizer);
    }
    Tokenization best{prompt, 0};
    for (const Tokens &recent : scope.recent_sequences) {
        Tokenization other = retokenize_as(prompt, recent, *texts_);
        if (other.n_unknown() < best.n_unknown() || (other.n_unknown() == best.n_unknown() && other.tokens == prompt)) {
            best = std::move(other);
        }
    }

    // A late read is not abandoned, which would keep the lookup from starting: that may wait for much longer.
    const Deadline time_to_search(kMinReadTimeout / 2);
    auto read = services.reads.start([cache = scope.target_cache, prompt, best, texts = texts_, time_to_search] {
        try {
            return retokenize_as_stored(*cache, prompt, best, *texts, time_to_search).tokens;
        } catch (const Error &) {
            return best.tokens;
        }
    });
    return read.has_started() && is_ready(read.result, kMinReadTimeout) ? read.result.get() : best.tokens;
}

} // namespace kvseq
