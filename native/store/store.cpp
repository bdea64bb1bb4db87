#include "store/store.h"

#include "base/log.h"

#include <algorithm>
#include <cmath>

namespace kvseq::store {
namespace {

constexpr double kWriterPatience = 30; // seconds
constexpr double kReaderPatience = 2;  // a host is waiting

void warn_of(const std::vector<std::string> &repairs) {
    if (!repairs.empty()) {
        warn(repairs[0], repairs.size() > 1 ? join(" (and ", repairs.size() - 1, " more repairs)") : "");
    }
}

// A chunk forks exactly where its tokens leave its parent's, so each step down is one lookup. There
// are several candidates only where a prefix is stored at several levels.
Match longest_path(const Config &config, Index &index, const Digest &root, const Tokens &tokens, Level worst,
                   std::vector<Digest> &suspects) {
    constexpr size_t kNone = SIZE_MAX;
    struct Node {
        Link link;
        size_t above;
    };
    std::vector<Node> nodes{{{root}, kNone}};
    size_t best = 0;
    for (size_t i = 0; i < nodes.size(); ++i) {
        const Link at = nodes[i].link;
        if (at.end > nodes[best].link.end || (at.end == nodes[best].link.end && at.level < nodes[best].link.level)) {
            best = i;
        }
        if (at.end == tokens.size()) {
            continue;
        }
        const Digest edge = edge_key(at.id, at.end, tokens[at.end]);
        for (const Row &row : index.on_edge(edge)) {
            if (row.level > worst || (row.base && config.hides_deltas)) {
                continue;
            }
            Header header;
            try {
                header = read_header(config.record(row.id));
            } catch (const Error &) {
                suspects.push_back(row.id);
                continue;
            }
            if (header.kind != Kind::chunk || header.parent != at.id || header.begin != at.end ||
                header.tokens[0] != tokens[at.end] || header.level != row.level || header.end() != row.end) {
                suspects.push_back(row.id);
                continue;
            }
            const auto fork =
                std::mismatch(header.tokens.begin(), header.tokens.end(), tokens.begin() + at.end, tokens.end());
            const auto end = static_cast<uint32_t>(fork.second - tokens.begin());
            nodes.push_back({{row.id, header.profile, header.base, header.level, header.begin, end}, i});
        }
    }
    Match match;
    for (; nodes[best].above != kNone; best = nodes[best].above) {
        match.path.push_back(nodes[best].link);
    }
    std::reverse(match.path.begin(), match.path.end());
    return match;
}

// A conversation that goes on from its end is recent, but no likelier for that to be wanted once it is
// over: counting its turns lets finished chats crowd out live ones. So only other visits add up.
void warm(const Config &config, Index &index, const std::vector<Link> &path) {
    const auto last = path.empty() ? std::nullopt : index.find(path.back().id);
    const bool goes_on = last && last->kind == Kind::chunk && last->end == path.back().end && index.is_leaf(last->id);
    for (const Link &link : path) {
        if (auto row = index.find(link.id)) {
            // Sharing a chunk's first few tokens says little about the rest.
            const double share = row->end > row->begin ? 1.0 * (link.end - link.begin) / (row->end - row->begin) : 1;
            const double heat = config.heat() + std::log2(share), top = std::max(heat, row->heat);
            row->heat = goes_on ? top : top + std::log2(std::exp2(heat - top) + std::exp2(row->heat - top));
            row->last_used = config.clock();
            index.update(*row);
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

void Store::query(const std::function<void(Index &)> &body) const {
    if (!is_present(config_.folder())) {
        return;
    }
    try {
        Index index(config_.index(), Index::Mode::read);
        body(index);
    } catch (const IndexDamaged &) {
        warn_of(
            Transaction::run(config_, kReaderPatience, true, [&](Transaction &repaired) { body(repaired.index()); }));
    }
}

void Store::change(const std::function<void(Transaction &)> &body, bool suspect) const {
    warn_of(Transaction::run(config_, kWriterPatience, suspect, body));
}

void Store::examine(const Digest &id) const {
    try {
        warn_of(Transaction::run(config_, kReaderPatience, false, [&](Transaction &change) { change.examine(id); }));
    } catch (const Error &error) {
        warn("cannot repair record ", id.hex(), ": ", error.what());
    }
}

Match Store::match(const Digest &root, const Tokens &tokens, Level worst) const {
    Match match;
    std::vector<Digest> suspects;
    query([&](Index &index) { match = longest_path(config_, index, root, tokens, worst, suspects); });
    for (const Digest &id : suspects) {
        examine(id);
    }
    return match;
}

std::optional<Row> Store::snapshot(const Match &match, Level worst) const {
    std::optional<Row> found;
    query([&](Index &index) {
        for (auto link = match.path.rbegin(); link != match.path.rend() && !found; ++link) {
            found = index.deepest_snapshot(link->id, link->end, worst);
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

std::optional<Record> Store::read(const Digest &id) const {
    try {
        return read_record(config_.record(id));
    } catch (const Error &) {
        bool indexed = false;
        query([&](Index &index) { indexed = index.find(id).has_value(); });
        if (indexed) {
            examine(id);
        }
        return std::nullopt;
    }
}

Store::Outcome Store::append(const std::vector<Record> &records, uint64_t earlier_bytes, bool has_rivals) const {
    Outcome outcome = Outcome::stored;
    change([&](Transaction &change) {
        Index &index = change.index();
        const Header &first = records.at(0).header;
        const auto parent = index.find(first.parent);
        const std::vector<Row> rivals = index.on_edge(first.edge());
        const bool beaten = !has_rivals && std::any_of(rivals.begin(), rivals.end(), [&](const Row &rival) {
            return rival.level <= first.level && !(rival.base && config_.hides_deltas);
        });
        if (beaten || (first.parent && (!parent || parent->end < first.begin))) {
            outcome = Outcome::stale;
            return;
        }
        Digest base; // one chain has one at most
        for (const Record &record : records) {
            base = record.header.base ? record.header.base : base;
        }
        if (base && !index.find(base)) {
            outcome = Outcome::stale;
            return;
        }
        uint64_t chain_bytes = earlier_bytes;
        for (const Record &record : records) {
            // A new prompt may claim half the store. Past that it only displaces what was used about once,
            // so that one huge prompt cannot flush a prefix that many share.
            const bool greedy = chain_bytes > config_.capacity(index) / 2;
            const uint64_t bytes = record.framing().size() + record.payload.size();
            if (!change.make_room(bytes, {record.header.parent, base}, greedy ? config_.heat() + 0.5 : INFINITY)) {
                outcome = Outcome::full;
                return;
            }
            change.put(record);
            chain_bytes += bytes;
        }
    });
    return outcome;
}

bool Store::replace(const Record &record) const {
    bool fits = false;
    change([&](Transaction &change) {
        fits = change.make_room(record.framing().size() + record.payload.size(), {record.header.id}, INFINITY);
        if (fits) {
            change.put(record);
        }
    });
    return fits;
}

void Store::erase(const Digest &id) const {
    warn_of(Transaction::run(config_, kReaderPatience, false, [&](Transaction &change) { change.erase(id); }));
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
        change.make_room(0, {}, INFINITY); // the cap may be lower than the last writer's
    });
}

double Store::number(const std::string &name) const {
    double value = 0;
    query([&](Index &index) { value = index.number(name); });
    return value;
}

} // namespace kvseq::store
