#include "cache/restore_limit.h"

#include "cache/record_check.h"
#include "codec/lossy/encoder/ends.h"

namespace kvseq {

size_t restore_limit(const store::Store &store, const store::Match &match, uint32_t n_prompt) {
    for (const store::Link &link : match.path) {
        if (!link.profile || link.end + codec::lossy::kMaxTokensToEvaluate <= n_prompt) {
            continue;
        }
        const std::optional<store::Record> record = store.read(link.id, check_payload_header);
        if (!record) {
            return link.begin;
        }
        const uint32_t n_to_evaluate =
            codec::lossy::count_tokens_to_evaluate(codec::Payload::read(record->payload), link.end, n_prompt);
        if (link.end + n_to_evaluate > n_prompt) {
            return n_prompt - std::min(n_to_evaluate, n_prompt - link.begin);
        }
    }
    return n_prompt;
}

} // namespace kvseq
