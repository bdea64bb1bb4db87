// What all the requests of a session use. Only the host's thread touches it.
#pragma once

#include "cache/save_queue.h"
#include "cache/store_reads.h"
#include "engine/engine.h"
#include "engine/messages.h"
#include "session/access_log.h"
#include "session/cost_model.h"
#include "session/pending_fetches.h"
#include "session/shared_prefill.h"

namespace kvseq {

struct SessionServices {
    const std::shared_ptr<const Tokenizer> tokenizer;
    const MessageEnds message_ends;
    CostModel costs;
    AccessLog access_log;
    SaveQueue saves;
    StoreReads reads;
    PendingFetches fetches;
    SharedPrefills prefills;

    SessionServices(const CacheResources &resources, const Engine &target, std::shared_ptr<const Tokenizer> vocabulary);

    size_t last_user_end(const Tokens &tokens) const { return last_user_message_end(tokens, message_ends, *tokenizer); }
};

} // namespace kvseq
