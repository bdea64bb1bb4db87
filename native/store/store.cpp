#include "store/store.h"

#include "base/log.h"
#include "store/admission.h"

#include <algorithm>
#include <cmath>

namespace kvseq::store {
namespace {

constexpr size_t kMostComplaints = 64;
constexpr double kRenewalSeconds = 3600;

// A chunk forks exactly where its tokens leave its parent's, so each step down is one lookup. There
// are several candidates only where a prefix is stored more than once, as at several levels.
struct Search {
    const Config &config;
    const Tokens &tokens;
    Level worst;
    std::function<bool(const Row &)> is_excluded;

    Match match;
    std::vector<Digest> suspects;
    std::vector<std::string> complaints;

    // The part of that chunk which the tokens follow, if it hangs from the end of `above`.
    std::optional<Link> follow(const Link &above, const Row &row) {
        if (row.level > worst || (row.base && config.hides_deltas) || is_excluded(row)) {
            return std::nullopt;
        }
        Header header;
        try {
            header = read_header(config.record(row.id));
        } catch (const Error &error) {
            match.met_unreadable |= error.fault() == Fault::unreadable;
            if (error.is_loss()) {
                suspects.push_back(row.id);
            } else {
                complaints.push_back(not_used(row.id, error));
            }
            return std::nullopt;
        }
        if (header.kind != Kind::chunk || header.parent != above.id || header.begin != above.end ||
            header.tokens[0] != tokens[above.end] || header.level != row.level || header.end() != row.end) {
            suspects.push_back(row.id);
            return std::nullopt;
        }
        const auto fork =
            std::mismatch(header.tokens.begin(), header.tokens.end(), tokens.begin() + above.end, tokens.end());
        const auto end = static_cast<uint32_t>(fork.second - tokens.begin());
        return Link{row.id, header.profile, header.base, header.level, header.begin, end};
    }

    // Appends the longest path from `top` to the match.
    void descend(Index &index, const Link &top) {
        struct Node {
            Link link;
            size_t above;
        };
        std::vector<Node> nodes{{top, 0}};
        size_t best = 0;
        for (size_t i = 0; i < nodes.size(); ++i) {
            const Link at = nodes[i].link, leader = nodes[best].link;
            if (at.end > leader.end || (at.end == leader.end && at.level < leader.level)) {
                best = i;
            }
            if (at.end == tokens.size()) {
                continue;
            }
            for (const Row &row : index.on_edge(edge_key(at.id, at.end, tokens[at.end]))) {
                if (const auto link = follow(at, row)) {
                    nodes.push_back({*link, i});
                }
            }
        }
        std::vector<Link> upwards;
        for (; best != 0; best = nodes[best].above) {
            upwards.push_back(nodes[best].link);
        }
        match.path.insert(match.path.end(), upwards.rbegin(), upwards.rend());
    }
};

// A conversation that goes on from its end is recent, but no likelier for that to be wanted once it is
// over: counting its turns lets finished chats crowd out live ones. So only other visits add up.
void warm(const Config &config, Index &index, const std::vector<Link> &path) {
    const auto is_chunk = [](const Link &link) { return link.begin < link.end; }; // a checkpoint may follow them
    const auto tip = std::find_if(path.rbegin(), path.rend(), is_chunk);
    const auto last = tip == path.rend() ? std::nullopt : index.find(tip->id);
    const bool goes_on = last && last->end == tip->end && index.is_leaf(last->id);
    // Its last chunk keeps all before it from eviction, so those are renewed once an hour, and not at every turn.
    const double now = config.clock();
    const bool is_renewed =
        goes_on && std::floor(last->last_used / kRenewalSeconds) == std::floor(now / kRenewalSeconds);
    for (auto link = is_renewed ? std::prev(tip.base()) : path.begin(); link != path.end(); ++link) {
        if (auto row = index.find(link->id)) {
            // Sharing a chunk's first few tokens says little about the rest.
            const double share = row->end > row->begin ? 1.0 * (link->end - link->begin) / (row->end - row->begin) : 1;
            const double heat = config.heat() + std::log2(share);
            row->heat = goes_on ? std::max(row->heat, heat) : add_heat(row->heat, heat);
            row->last_used = now;
            index.update(*row);
        }
    }
}

// One that is gone by now, damaged or unsupported is as good as read.
void require_readable(const Path &record) {
    try {
        read_header(record);
    } catch (const Error &error) {
        if (error.fault() == Fault::unreadable) {
            throw;
        }
    }
}

} // namespace

void Match::cut(uint32_t most) {
    while (!path.empty() && path.back().begin >= most) {
        path.pop_back();
    }
    if (!path.empty()) {
        path.back().end = std::min(path.back().end, most);
    }
}

Store Store::without_waiting() const {
    static const std::atomic<bool> kAtOnce{true};
    return until(kAtOnce);
}

Store Store::until(const std::atomic<bool> &stop) const {
    Store copy = *this;
    copy.config_.stop = &stop;
    return copy;
}

void Store::complain(const std::string &message) const {
    std::unique_lock guard(shared_->mutex);
    if (shared_->complaints.size() == kMostComplaints) {
        shared_->complaints.clear();
    }
    const bool is_new = shared_->complaints.insert(message).second;
    guard.unlock();
    if (is_new) {
        warn(message);
    }
}

void Store::warn_of(const Findings &findings) const {
    const auto summary = [](const std::vector<std::string> &lines) {
        return lines[0] + (lines.size() > 1 ? join(" (and ", lines.size() - 1, " more)") : "");
    };
    if (!findings.repairs.empty()) {
        warn(summary(findings.repairs));
    }
    if (!findings.skipped.empty()) {
        complain(summary(findings.skipped));
    }
}

void Store::query(const std::function<void(Index &)> &body) const {
    if (is_missing(config_.folder())) {
        return;
    }
    try {
        Index index(config_.index(), Index::Mode::read);
        body(index);
    } catch (const IndexDamaged &) {
        const auto repeat = [&](Transaction &repaired) { body(repaired.index()); };
        warn_of(change_quietly(repeat, true, WriterLock::kShortPatience));
    }
}

Findings Store::change_quietly(const std::function<void(Transaction &)> &body, bool suspect, double patience) const {
    const auto held = lock().take(config_, patience);
    return Transaction::run(config_, suspect, body);
}

void Store::change(const std::function<void(Transaction &)> &body, bool suspect) const {
    warn_of(change_quietly(body, suspect, WriterLock::kLongPatience));
}

void Store::remove_if_damaged(const Digest &id, const Check &check) const {
    try {
        bool is_indexed = false;
        query([&](Index &index) { is_indexed = index.find(id).has_value(); });
        if (is_indexed) {
            const auto remove = [&](Transaction &change) { change.remove_if_damaged(id, check); };
            warn_of(change_quietly(remove, false, WriterLock::kShortPatience));
        }
    } catch (const Error &error) {
        complain(join("cannot repair record ", id.hex(), ": ", error.what()));
        set_aside(id);
    }
}

void Store::set_aside(const Digest &id) const {
    const std::scoped_lock guard(shared_->mutex);
    shared_->set_aside.insert(id);
}

std::function<bool(const Row &)> Store::exclusion(const Filter &filter) const {
    return [this, &filter](const Row &row) {
        const std::scoped_lock guard(shared_->mutex);
        return shared_->set_aside.count(row.id) || filter.lacking_profiles.count(row.profile);
    };
}

Match Store::match(const Digest &root, const Tokens &tokens, const Filter &filter, const Match &start) const {
    Search search{config_, tokens, filter.worst, exclusion(filter)};
    const auto is_excluded = [&](const Link &link) { return search.is_excluded({link.id, {}, link.profile}); };
    query([&](Index &index) {
        // A record is erased with all below it, so the last one vouches for the path.
        const auto last = start.path.empty() ? std::nullopt : index.find(start.path.back().id);
        const bool resumes =
            last && last->end >= start.length() && std::none_of(start.path.begin(), start.path.end(), is_excluded);
        search.match = resumes ? start : Match();
        search.descend(index, resumes ? start.path.back() : Link{root});
    });
    for (const std::string &message : search.complaints) {
        complain(message);
    }
    for (const Digest &id : search.suspects) {
        remove_if_damaged(id, {});
    }
    return search.match;
}

std::optional<Row> Store::snapshot(const Match &match, const Filter &filter) const {
    const auto is_excluded = exclusion(filter);
    std::optional<Row> found;
    query([&](Index &index) {
        for (auto link = match.path.rbegin(); link != match.path.rend() && !found; ++link) {
            const std::vector<Row> rows = index.snapshots(link->id, link->end, filter.worst);
            const auto usable = std::find_if_not(rows.begin(), rows.end(), is_excluded);
            found = usable == rows.end() ? std::nullopt : std::optional(*usable);
        }
    });
    return found;
}

Match path_to(Index &index, const Digest &id, uint32_t end) {
    Match match;
    // Each step must go down in position, so that a damaged index cannot make a cycle.
    for (auto row = index.find(id); row && row->kind == Kind::chunk && row->begin < end && end <= row->end;
         row = index.find(row->parent)) {
        match.path.push_back({row->id, row->profile, row->base, row->level, row->begin, end});
        end = row->begin;
    }
    std::reverse(match.path.begin(), match.path.end());
    return end == 0 ? match : Match();
}

Match Store::path_to(const Digest &id, uint32_t end) const {
    Match match;
    query([&](Index &index) { match = store::path_to(index, id, end); });
    return match;
}

Match Store::path_through(const Digest &id) const {
    Match match;
    query([&](Index &index) { match = store::path_to(index, id, index.find(id).value_or(Row()).end); });
    return match;
}

std::optional<Record> Store::load(const Digest &id, const Check &check) const {
    try {
        return read_record(config_.record(id), check);
    } catch (const Error &error) {
        if (!error.is_loss()) {
            throw;
        }
    }
    remove_if_damaged(id, check);
    return std::nullopt;
}

std::optional<Record> Store::read(const Digest &id, const Check &check) const {
    try {
        return load(id, check);
    } catch (const Error &error) {
        complain(not_used(id, error));
        if (error.fault() == Fault::unsupported) {
            set_aside(id);
        }
        return std::nullopt;
    }
}

Digest Store::unused_name(Digest id) const {
    while (is_present(config_.record(id))) {
        require_readable(config_.record(id));
        const Digest next = secure_digest({&id, sizeof id});
        std::copy(next.bytes.begin() + 8, next.bytes.end(), id.bytes.begin() + 8); // a root stays in its family
    }
    return id;
}

Store::Outcome Store::append(const Offer &offer) const {
    Outcome outcome = Outcome::stored;
    change([&](Transaction &change) {
        Index &index = change.index();
        const Header &first = offer.records.at(0).header;
        const auto parent = index.find(first.parent);
        const std::vector<Row> rivals = index.on_edge(first.edge());
        const bool beaten = !offer.has_rivals && std::any_of(rivals.begin(), rivals.end(), [&](const Row &rival) {
            return rival.level <= first.level && !(rival.base && config_.hides_deltas);
        });
        Digest base; // one chain has one at most
        for (const Record &record : offer.records) {
            base = record.header.base ? record.header.base : base;
        }
        if (beaten || (first.parent && (!parent || parent->end < first.begin)) || (base && !index.find(base))) {
            outcome = Outcome::stale;
            return;
        }
        uint64_t n_bytes = offer.earlier_bytes;
        for (size_t i = 0; i < offer.records.size(); ++i) {
            const Record &record = offer.records[i];
            if (!admit(change, record, offer.keys.at(i), {record.header.parent, base}, n_bytes)) {
                outcome = Outcome::full;
                return;
            }
            n_bytes += record.file_size();
            const std::scoped_lock guard(shared_->mutex);
            shared_->set_aside.erase(record.header.id);
        }
    });
    return outcome;
}

Error Store::refuse(const std::vector<Digest> &keys) const {
    bool is_disk_full = false;
    query([&](Index &index) { is_disk_full = config_.is_disk_full(index); });
    if (is_disk_full) {
        return {KVSEQ_ERR_IO, "the disk is full, or nearly; free some space, or set KVSEQ_MAX_SIZE"};
    }
    change([&](Transaction &change) { count_refusals(change, keys); });
    return {KVSEQ_ERR_IO, "a prompt does not fit in the cache, beside entries that are pinned or used more often; "
                          "raise KVSEQ_MAX_SIZE"};
}

bool Store::replace(const Record &record) const {
    bool fits = false;
    change([&](Transaction &change) {
        fits = change.make_room(record.file_size(), {record.header.id}, HUGE_VAL);
        if (fits) {
            change.put(record, config_.heat());
        }
    });
    return fits;
}

void Store::record(const std::vector<Visit> &visits) const {
    change([&](Transaction &change) {
        Index &index = change.index();
        for (const Visit &visit : visits) {
            warm(config_, index, visit.path);
            for (const auto &[name, value] : visit.add) {
                index.set_number(name, index.number(name) + value);
            }
            for (const auto &[name, value] : visit.set) {
                index.set_number(name, value);
            }
        }
        if (config_.max_bytes) {
            change.make_room(0, {}, HUGE_VAL); // it may be lower than the last writer's
        }
    });
}

double Store::number(const std::string &name) const {
    double value = 0;
    query([&](Index &index) { value = index.number(name); });
    return value;
}

} // namespace kvseq::store
