#include "store/store.h"

#include "base/files.h"
#include "base/log.h"
#include "store/admission.h"
#include "store/heat.h"
#include "store/raw_tier.h"
#include "store/search.h"

#include <algorithm>
#include <cmath>

namespace kvseq::store {
namespace {

// This bounds the memory that suppressing repeated warnings takes. Once it is reached, they may all be given again.
constexpr size_t kMaxRecentWarnings = 64;

// Returns whether a chunk can serve a lookup for which `worst` is the worst acceptable level.
bool can_serve(const Row &chunk, Level worst, const Config &config) {
    const bool is_hidden_delta = chunk.base && config.hides_deltas;
    return chunk.level <= worst && !is_hidden_delta;
}

// Throws if the system cannot read the file. It is no error if the file is damaged, is unsupported, or has just gone.
void require_readable(const Path &path) {
    try {
        read_header(path);
    } catch (const Error &error) {
        if (error.fault() == Fault::unreadable) {
            throw;
        }
    }
}

// Returns the base of the deltas in a chain, or zero if it has none.
Digest base_of(const RecordChain &offer) {
    Digest base;
    for (const Record &record : offer.records) {
        if (record.header.base) {
            base = record.header.base;
        }
    }
    return base;
}

// Returns whether the trie has changed, since the chain was made, in a way that makes it useless or redundant.
bool is_stale(Transaction &change, const RecordChain &offer) {
    Index &index = change.index();
    const Header &first = offer.records.at(0).header;
    const std::optional<Row> parent = index.find(first.parent);
    const std::vector<Row> on_same_edge = index.on_edge(first.edge());

    const auto serves_instead = [&](const Row &other) { return can_serve(other, first.level, change.config()); };
    if (!offer.allows_duplicate && std::any_of(on_same_edge.begin(), on_same_edge.end(), serves_instead)) {
        return true;
    }
    const bool parent_reaches_fork = parent && parent->end >= first.begin;
    if (first.parent && !parent_reaches_fork) {
        return true;
    }
    const Digest base = base_of(offer);
    return base && !index.find(base);
}

// Returns the first of some messages, and says how many others there are.
std::string summarize(const std::vector<std::string> &messages) {
    if (messages.size() == 1) {
        return messages.front();
    }
    return join(messages.front(), " (and ", messages.size() - 1, " more)");
}

// The log counts against the cap, and takes at most about a hundredth of it. It gives way before any entry has to.
void log_requests(const Config &config, Index &index, const std::vector<Visit> &visits) {
    constexpr uint64_t kMaxRequests = 1000;
    constexpr uint64_t kRequestsPerBlock = 10;
    for (const Visit &visit : visits) {
        if (!visit.request.empty()) {
            index.add_request(visit.request);
        }
    }
    const uint64_t capacity = config.capacity(index);
    uint64_t n_kept = std::min(kMaxRequests, capacity / 100 / kBlockBytes * kRequestsPerBlock);
    index.trim_requests(n_kept);
    while (n_kept > 0 && config.usage(index) > capacity) {
        n_kept /= 2;
        index.trim_requests(n_kept);
    }
}

} // namespace

uint64_t RecordChain::bytes() const {
    uint64_t sum = 0;
    for (const Record &record : records) {
        sum += round_up(record.file_size(), kBlockBytes);
    }
    return sum;
}

Store Store::until(const std::atomic<bool> &stop) const {
    Store copy = *this;
    copy.config_.stop = &stop;
    return copy;
}

Store Store::without_waiting() const {
    static const std::atomic<bool> kAlreadyStopped{true};
    return until(kAlreadyStopped);
}

// --- Looking up ---

Match Store::match(const Digest &root, const Tokens &tokens, const Filter &filter, const Match &start) const {
    const auto is_usable = [&](const Row &chunk) {
        return can_serve(chunk, filter.worst, config_) && !is_excluded(chunk.id, chunk.profile, filter);
    };
    PrefixSearch search(config_, tokens, is_usable);
    Match found;
    query([&](Index &index) {
        const Match resumed = can_resume(index, start, filter) ? start : Match();
        found = search.extend(index, root, resumed);
        found.n_compactions = count_compactions(index);
    });

    for (const std::string &message : search.warnings()) {
        warn_once(message);
    }
    for (const Digest &id : search.suspects()) {
        remove_if_damaged(id, PayloadCheck());
    }
    return found;
}

// Returns whether all of an earlier match is still stored as it was, and usable.
bool Store::can_resume(Index &index, const Match &start, const Filter &filter) const {
    if (start.path.empty() || start.n_compactions != count_compactions(index)) {
        return false;
    }
    // Erasing a record erases all below it. So if the last chunk is still there, the whole path is.
    const std::optional<Row> last = index.find(start.path.back().id);
    if (!last || last->end < start.length()) {
        return false;
    }
    return std::none_of(start.path.begin(), start.path.end(),
                        [&](const Link &link) { return is_excluded(link.id, link.profile, filter); });
}

bool Store::is_excluded(const Digest &id, const Digest &profile, const Filter &filter) const {
    const std::scoped_lock guard(shared_->mutex);
    return shared_->excluded_ids.count(id) > 0 || filter.missing_profiles.count(profile) > 0;
}

std::optional<Row> Store::last_checkpoint(const Match &match, const Filter &filter) const {
    std::optional<Row> found;
    query([&](Index &index) {
        for (auto link = match.path.rbegin(); link != match.path.rend(); ++link) {
            for (const Row &row : index.checkpoints(link->id, link->end, filter.worst)) {
                if (!is_excluded(row.id, row.profile, filter)) {
                    found = row;
                    return;
                }
            }
        }
    });
    return found;
}

Match Store::path_to(const Digest &id, uint32_t end) const {
    Match found;
    query([&](Index &index) { found = store::path_to(index, id, end); });
    return found;
}

Match Store::path_through(const Digest &id) const {
    Match found;
    query([&](Index &index) {
        const std::optional<Row> row = index.find(id);
        const uint32_t end = row ? row->end : 0;
        found = store::path_to(index, id, end);
    });
    return found;
}

double Store::number(const std::string &name) const {
    double value = 0;
    query([&](Index &index) { value = index.number(name); });
    return value;
}

// --- Reading ---

std::optional<Record> Store::load(const Digest &id, const PayloadCheck &check) const {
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

std::optional<Record> Store::read(const Digest &id, const PayloadCheck &check) const {
    try {
        return load(id, check);
    } catch (const Error &error) {
        warn_once(skipped_record_message(id, error));
        // An unreadable record may be readable the next time, but an unsupported one will stay unsupported.
        if (error.fault() == Fault::unsupported) {
            exclude_record(id);
        }
        return std::nullopt;
    }
}

void Store::exclude_record(const Digest &id) const {
    const std::scoped_lock guard(shared_->mutex);
    shared_->excluded_ids.insert(id);
}

// Runs Transaction::remove_if_damaged() for a reader. If the store cannot be changed, the record is excluded instead.
void Store::remove_if_damaged(const Digest &id, const PayloadCheck &check) const {
    try {
        // A record that was merely evicted has no row either, and is not worth taking the lock for.
        bool has_row = false;
        query([&](Index &index) { has_row = index.find(id).has_value(); });
        if (has_row) {
            const auto repair = [&](Transaction &change) { change.remove_if_damaged(id, check); };
            warn_of(change_quietly(repair, Reconcile::if_needed, WriterLock::kShortTimeoutSeconds));
        }
    } catch (const Error &error) {
        warn_once(join("cannot repair record ", id.hex(), ": ", error.what()));
        exclude_record(id);
    }
}

// --- Writing ---

Digest Store::unused_id(Digest id) const {
    while (is_present(config_.record(id))) {
        require_readable(config_.record(id));
        // Only the second half changes, so that a root stays in its family.
        const Digest rehashed = secure_digest(View(&id, sizeof id));
        std::copy(rehashed.bytes.begin() + kFamilyBytes, rehashed.bytes.end(), id.bytes.begin() + kFamilyBytes);
    }
    return id;
}

Store::Outcome Store::append(const RecordChain &offer) const {
    Outcome outcome = Outcome::stored;
    change([&](Transaction &change) {
        if (is_stale(change, offer)) {
            outcome = Outcome::stale;
        } else if (admit_chain(change, offer)) {
            outcome = Outcome::stored;
        } else {
            outcome = Outcome::full;
        }
    });
    return outcome;
}

// Stores the records in order. Returns false at the first that is not admitted.
bool Store::admit_chain(Transaction &change, const RecordChain &offer) const {
    const Digest base = base_of(offer);
    uint64_t stored_bytes = offer.earlier_bytes;
    for (size_t i = 0; i < offer.records.size(); ++i) {
        const Record &record = offer.records[i];
        if (record.header.coding == Coding::raw && !RawTier(config_, change.index()).has_room_for(record.file_size())) {
            return false;
        }
        const ProtectedIds needed{record.header.parent, base};
        if (!admit(change, record, offer.keys.at(i), needed, stored_bytes)) {
            return false;
        }
        stored_bytes += record.file_size();

        // If a faulty record with this id was excluded, it has now been replaced.
        const std::scoped_lock guard(shared_->mutex);
        shared_->excluded_ids.erase(record.header.id);
    }
    return true;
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
        const ProtectedIds old_version{record.header.id};
        fits = change.make_room(record.file_size(), old_version, /*max_heat=*/HUGE_VAL);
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
            count_visit(config_, index, visit.path);
            for (const auto &[name, amount] : visit.add) {
                index.set_number(name, index.number(name) + amount);
            }
            for (const auto &[name, value] : visit.set) {
                index.set_number(name, value);
            }
        }
        // This process may have a lower cap than the last writer had, and it must hold even if nothing is saved.
        if (config_.max_bytes > 0) {
            change.make_room(/*bytes=*/0, ProtectedIds(), /*max_heat=*/HUGE_VAL);
        }
        log_requests(config_, index, visits);
    });
}

// --- Direct access ---

void Store::query(const std::function<void(Index &)> &body) const {
    // Until its first change, a store that the first release made has only that release's index.
    const bool has_own_folder = !is_missing(config_.folder());
    if (!has_own_folder && is_missing(config_.first_folder())) {
        return;
    }
    if (has_own_folder && config_.is_first_index_newer()) {
        index_first_release_records();
    }
    try {
        Index index(has_own_folder ? config_.index() : config_.first_index(), Index::Mode::read);
        body(index);
    } catch (const IndexDamaged &) {
        const auto query_again = [&](Transaction &repaired) { body(repaired.index()); };
        warn_of(change_quietly(query_again, Reconcile::always, WriterLock::kShortTimeoutSeconds));
    }
}

// A reader can do without them, so it does not wait, and it is no error if the store cannot be changed.
void Store::index_first_release_records() const {
    try {
        const auto touch_index = [&](Transaction &change) { change.index().set_number("reconciled", config_.clock()); };
        without_waiting().change(touch_index, Reconcile::always);
    } catch (const Error &) { // NOLINT(bugprone-empty-catch): the next change finds them
    }
}

void Store::change(const Transaction::Body &body, Reconcile when) const {
    warn_of(change_quietly(body, when, WriterLock::kLongTimeoutSeconds));
}

Findings Store::change_quietly(const Transaction::Body &body, Reconcile when, double lock_timeout_seconds) const {
    const std::unique_ptr<FileLock> held = lock().take(config_, lock_timeout_seconds);
    return Transaction::run(config_, when, body);
}

// --- Warnings ---

void Store::warn_once(const std::string &message) const {
    if (remember_warning(message)) {
        warn(message);
    }
}

// Adds a message to the recent warnings, and returns whether it is new among them.
bool Store::remember_warning(const std::string &message) const {
    const std::scoped_lock guard(shared_->mutex);
    if (shared_->recent_warnings.size() == kMaxRecentWarnings) {
        shared_->recent_warnings.clear();
    }
    return shared_->recent_warnings.insert(message).second;
}

void Store::warn_of(const Findings &findings) const {
    if (!findings.repairs.empty()) {
        warn(summarize(findings.repairs));
    }
    // A repair happens once, but a skipped file is met again and again.
    if (!findings.skipped.empty()) {
        warn_once(summarize(findings.skipped));
    }
}

} // namespace kvseq::store
