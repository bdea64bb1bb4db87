// The names under which the store's index keeps its counters. session/access_log.h adds to them, and admin/stats.h
// reports them. The index takes any name, and one that was never added to reads as 0.
#pragma once

namespace kvseq::counters {

constexpr const char *kRequests = "requests";
constexpr const char *kHits = "hits";
constexpr const char *kMisses = "misses";
constexpr const char *kPromptTokens = "prompt_tokens";
constexpr const char *kTokensFromMemory = "tokens_from_memory";
constexpr const char *kTokensRestored = "tokens_restored";
constexpr const char *kTokensEvaluated = "tokens_evaluated";
constexpr const char *kSecondsSaved = "seconds_saved"; // which reports call "prefill_seconds_saved"

} // namespace kvseq::counters
