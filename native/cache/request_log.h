// The record that each request ends in, and the store's log of recent ones. A record is a JSON object, which holds no
// prompt text. docs/cli.md lists its fields, under `cache log`.
#pragma once

#include "base/json.h"
#include "store/store.h"

namespace kvseq {

// Why a request evaluated what it did.
namespace reasons {

constexpr const char *kHit = "hit";
constexpr const char *kEmpty = "empty";
constexpr const char *kDiffers = "differs";
constexpr const char *kNoCheckpoint = "no_checkpoint";
constexpr const char *kPrefillSooner = "prefill_sooner";
constexpr const char *kUnreadable = "unreadable";
constexpr const char *kRefreshed = "refreshed";
constexpr const char *kNotCached = "not_cached";

} // namespace reasons

// Returns the fields of `given` that a record has, with the defaults of those that it lacks. Throws KVSEQ_ERR_ARGUMENT
// if one has a value that it cannot have.
Json complete_request(const Json &given, double time, const std::string &model);

// These two take a complete record.

// What it adds to each of the counters that counters.h names.
Json count_request(const Json &record);
// One line for a person.
std::string summarize_request(const Json &record);

// The recent records, complete, and the oldest first. Any that this version cannot read are left out.
std::vector<Json> read_request_log(const store::Store &store);

} // namespace kvseq
