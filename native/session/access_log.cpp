#include "session/access_log.h"

#include "cache/counters.h"

#include <utility>

namespace kvseq {
namespace {

store::Visit visit_to(const CacheHit &hit) {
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
    return visit;
}

} // namespace

void AccessLog::add_request(const Outcome &outcome, const CacheHit &hit) {
    if (outcome.n_prompt == 0) {
        return;
    }
    store::Visit visit = visit_to(hit);
    if (outcome.n_restored > 0) {
        visit.add[counters::kHits] = 1;
        visit.add[counters::kTokensRestored] = static_cast<double>(outcome.n_restored);
        visit.add[counters::kSecondsSaved] = outcome.seconds_saved;
    } else {
        // It is no miss if the sequence held half of the tokens that could have been restored: all but the last.
        const bool was_mostly_held = 2 * outcome.n_held >= outcome.n_prompt - 1;
        visit.add[counters::kMisses] = was_mostly_held ? 0 : 1;
    }
    visits_.push_back(std::move(visit));
}

void AccessLog::add_edit(const store::Match &original, size_t n_reused) {
    store::Visit visit;
    visit.path = original.path;
    visit.add[counters::kTokensRestored] = static_cast<double>(n_reused);
    visits_.push_back(std::move(visit));
}

void AccessLog::add_visit(const CacheHit &hit) { visits_.push_back(visit_to(hit)); }

std::vector<store::Visit> AccessLog::take() { return std::exchange(visits_, {}); }

} // namespace kvseq
