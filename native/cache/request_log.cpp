#include "cache/request_log.h"

#include "cache/counters.h"

#include <iomanip>

namespace kvseq {
namespace {

constexpr const char *kTokensApproximate = "tokens_approximate";

// What the summary says of each reason.
const std::map<std::string, std::string> &explanations() {
    static const std::map<std::string, std::string> by_reason{
        {reasons::kHit, ""},
        {reasons::kEmpty, "nothing is stored for this model and namespace"},
        {reasons::kDiffers, "it differs from the stored prompts"},
        {reasons::kNoCheckpoint,
         "this model needs a checkpoint, and none is stored where it leaves the stored prompts"},
        {reasons::kPrefillSooner, "prefilling was sooner than restoring"},
        {reasons::kUnreadable, "the store could not be read, or not in time"},
        {reasons::kRefreshed, "its approximate KV was due to be refreshed"},
        {reasons::kNotCached, "this request does not use the disk cache"},
    };
    return by_reason;
}

Json amount_in(const Json &given, const char *key) {
    Json value = given.value(key, Json(0));
    if (!value.is_number() || value.get<double>() < 0 || value.get<double>() > UINT32_MAX) {
        fail(KVSEQ_ERR_ARGUMENT, "a request's ", key, " must be a number from 0 to ", UINT32_MAX);
    }
    return value;
}

} // namespace

Json complete_request(const Json &given, double time, const std::string &model) {
    if (!given.is_object()) {
        fail(KVSEQ_ERR_ARGUMENT, "a request's record must be a JSON object");
    }
    Json record{{"time", time}, {"model", model}};
    for (const char *key : {counters::kPromptTokens, counters::kTokensFromMemory, counters::kTokensRestored,
                            counters::kTokensEvaluated, kTokensApproximate}) {
        record[key] = amount_in(given, key).get<uint64_t>();
    }
    record["prefill_seconds_saved"] = amount_in(given, "prefill_seconds_saved").get<double>();

    const Json reason = given.value("reason", Json(reasons::kNotCached));
    if (!reason.is_string() || explanations().count(reason.get<std::string>()) == 0) {
        fail(KVSEQ_ERR_ARGUMENT, "a request cannot have the reason ", dump(reason));
    }
    record["reason"] = reason;
    if (given.contains("position")) {
        record["position"] = amount_in(given, "position").get<uint64_t>();
    }
    for (const char *key : {"root", "parent", "branch"}) {
        if (!given.contains(key)) {
            continue;
        }
        if (!given.at(key).is_string() || !Digest::parse(given.at(key).get<std::string>())) {
            fail(KVSEQ_ERR_ARGUMENT, "a request's ", key, " must be an id");
        }
        record[key] = given.at(key);
    }
    return record;
}

Json count_request(const Json &record) {
    const auto count = [&](const char *key) { return record.at(key).get<uint64_t>(); };
    const bool is_hit = count(counters::kTokensRestored) > 0;
    // It is no miss if memory held half of the tokens that could have been restored: all but the last.
    const bool was_mostly_held = 2 * count(counters::kTokensFromMemory) + 1 >= count(counters::kPromptTokens);
    const bool is_miss = !is_hit && !was_mostly_held && record.at("reason") != reasons::kNotCached;

    Json amounts{{counters::kRequests, 1}, {counters::kHits, is_hit ? 1 : 0}, {counters::kMisses, is_miss ? 1 : 0}};
    for (const char *key : {counters::kPromptTokens, counters::kTokensFromMemory, counters::kTokensRestored,
                            counters::kTokensEvaluated, "prefill_seconds_saved"}) {
        amounts[key] = record.at(key);
    }
    return amounts;
}

std::string summarize_request(const Json &record) {
    const auto count = [&](const char *key) { return record.at(key).get<uint64_t>(); };
    std::string line =
        join(count(counters::kPromptTokens), " tokens: ", count(counters::kTokensFromMemory), " from memory, ",
             count(counters::kTokensRestored), " from disk, ", count(counters::kTokensEvaluated), " evaluated");
    if (count(kTokensApproximate) > 0) {
        line += join("; ", count(kTokensApproximate), " are approximate");
    }
    if (const double seconds = record.at("prefill_seconds_saved"); seconds > 0) {
        line += join("; saved ", std::fixed, std::setprecision(2), seconds, " s");
    }
    const std::string reason = record.at("reason");
    if (reason != reasons::kHit) {
        line += "; " + explanations().at(reason);
    }
    if ((reason == reasons::kDiffers || reason == reasons::kNoCheckpoint) && record.contains("position")) {
        line += join(", after ", count("position"), " tokens");
    }
    return line;
}

std::vector<Json> read_request_log(const store::Store &store) {
    std::vector<std::string> lines;
    store.query([&](store::Index &index) { lines = index.requests(); });
    std::vector<Json> records;
    for (const std::string &line : lines) {
        try {
            const Json logged = Json::parse(line);
            records.push_back(complete_request(logged, logged.at("time"), logged.at("model")));
        } catch (const std::exception &) {
            continue; // It is damaged, or a newer version wrote it.
        }
    }
    return records;
}

} // namespace kvseq
