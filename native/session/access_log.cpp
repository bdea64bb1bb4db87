#include "session/access_log.h"

#include "cache/counters.h"
#include "cache/request_log.h"

#include <utility>

namespace kvseq {

void AccessLog::add_request(const Json &record) {
    store::Visit visit;
    visit.request = dump(record);
    const Json amounts = count_request(record);
    for (const auto &[name, amount] : amounts.items()) {
        visit.add[name == "prefill_seconds_saved" ? counters::kSecondsSaved : name] = amount;
    }
    visits_.push_back(std::move(visit));
}

void AccessLog::add_visit(const CacheHit &hit) {
    store::Visit visit;
    visit.path = hit.replay_path.empty() ? hit.match.path : hit.replay_path;
    if (hit.checkpoint) {
        store::Link link;
        link.id = hit.checkpoint->id;
        link.level = hit.checkpoint->level;
        link.begin = hit.checkpoint->begin;
        link.end = hit.checkpoint->begin;
        visit.path.push_back(link);
    }
    visits_.push_back(std::move(visit));
}

void AccessLog::add_visit(const store::Match &path) {
    store::Visit visit;
    visit.path = path.path;
    visits_.push_back(std::move(visit));
}

std::vector<store::Visit> AccessLog::take() { return std::exchange(visits_, {}); }

} // namespace kvseq
