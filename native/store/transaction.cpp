#include "store/transaction.h"

#include <chrono>
#include <set>

namespace kvseq::store {
namespace {

constexpr double kHalfLifeSeconds = 2 * 24 * 3600;
constexpr uint64_t kDefaultCap = uint64_t{20} << 30;
// What one more row can add to the index and to the folder, if every tree splits a page at once.
constexpr uint64_t kGrowthBytes = 12 * kBlockBytes;
constexpr uint64_t kAmpleFreeBytes = uint64_t{1} << 30;
constexpr const char *kMostHeld = "most_held_bytes";

// The largest number, if the system cannot tell.
uint64_t free_bytes(const Path &directory) {
    std::error_code unknown;
    return std::filesystem::space(directory, unknown).available;
}

} // namespace

double Config::seconds_since_epoch() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

double Config::heat() const { return clock() / kHalfLifeSeconds; }

uint64_t Config::usage(Index &index) const {
    return index.disk_bytes() + std::max(index.own_bytes(), size_of(this->index())) + size_of(folder()) +
           size_of(directory);
}

uint64_t Config::capacity(Index &index) const {
    if (max_bytes) {
        return max_bytes;
    }
    const uint64_t used = usage(index), quarter = free_bytes(directory) / 4 + used / 4;
    const auto most_held = static_cast<uint64_t>(std::clamp(index.number(kMostHeld), 0.0, 1e18));
    return std::max({std::min(kDefaultCap, quarter), used, most_held});
}

// A store within its quarter leaves three times its size free. So this only holds once other files have grown.
bool Config::is_disk_full(Index &index) const {
    return max_bytes == 0 && free_bytes(directory) < std::min(kAmpleFreeBytes, 2 * usage(index));
}

Findings Transaction::run(const Config &config, bool suspect, const std::function<void(Transaction &)> &change) {
    try {
        const Index readable(config.index(), Index::Mode::read); // or else nothing is touched
    } catch (const IndexDamaged &) {
        suspect = true;
    }
    Files &files = *config.files;
    suspect |= !is_missing(config.marker());
    files.write(config.marker(), {});
    files.sync(config.folder());

    Findings findings;
    const auto attempt = [&](bool check) {
        Transaction transaction(config, findings);
        transaction.open(check);
        change(transaction);
        files.sync(config.folder()); // the files are durable before the index points to them
        transaction.index().commit();
        files.sync_with(config.index(), [&] { transaction.index().sync(); });
        if (transaction.is_reconciled_) {
            files.remove(config.marker());
        }
    };
    try {
        attempt(suspect);
    } catch (const IndexDamaged &) {
        attempt(true);
    }
    return findings;
}

void Transaction::open(bool suspect) {
    try {
        index_.emplace(config_.index(), Index::Mode::write);
        if (suspect) {
            index_->check();
            reconcile();
        }
    } catch (const IndexDamaged &damage) {
        const bool existed = !is_missing(config_.index());
        index_.reset();
        config_.files->remove(config_.index());
        config_.files->write(config_.index(), {});
        index_.emplace(config_.index(), Index::Mode::create);
        reconcile();
        if (existed || index_->disk_bytes()) {
            findings_.repairs.push_back(join(damage.what(), "; rebuilt it"));
        }
    }
    capacity_ = config_.capacity(*index_);
    remember_size();
}

void Transaction::remember_size() {
    const double before = index_->number(kMostHeld);
    const double most = std::max(before, static_cast<double>(config_.usage(*index_)));
    index_->set_number(kMostHeld, std::min(most, static_cast<double>(capacity_)));
}

void Transaction::reconcile() {
    std::map<Digest, Row> unseen;
    for (const Row &row : index_->all()) {
        unseen[row.id] = row;
    }
    std::set<Digest> pins;
    for (const Path &path : list_folder(config_.folder())) {
        const auto unfinished = unfinished_name(path);
        const auto id = Digest::parse((unfinished ? Path(*unfinished) : path).stem().string());
        if (!id) {
            continue; // not a file of ours
        }
        if (unfinished) {
            config_.files->remove(path);
        } else if (path == config_.pin(*id)) {
            pins.insert(*id);
        } else if (path == config_.record(*id)) {
            const auto row = unseen.extract(*id);
            Header header;
            try {
                if (row && row.mapped().bytes == size_of(path)) {
                    continue;
                }
                header = read_header(path);
            } catch (const Error &error) {
                is_reconciled_ &= error.fault() != Fault::unreadable;
                deal_with(*id, error);
                continue;
            }
            enter(header, config_.heat());
        }
    }
    for (const auto &[id, row] : unseen) {
        if (const size_t erased = erase(id); erased > 1) {
            findings_.repairs.push_back(
                join("record ", id.hex(), " is missing; removed the ", erased - 1, " that needed it"));
        }
    }
    const auto was_skipped = [&](const Digest &id) {
        return id && !index_->find(id) && !is_missing(config_.record(id));
    };
    for (const Row &row : index_->orphans()) {
        if (!was_skipped(row.parent) && !was_skipped(row.base)) {
            erase(row.id);
        }
    }
    for (const Row &row : index_->all()) {
        const bool pinned = pins.erase(row.id) != 0;
        if (row.kind != Kind::conversation && pinned != row.pinned) {
            set_pinned(row, pinned);
        }
    }
    for (const Digest &id : pins) {
        if (!was_skipped(id)) {
            config_.files->remove(config_.pin(id));
        }
    }
}

void Transaction::enter(const Header &header, double heat) {
    Row row{header.id,       header.parent, header.profile,
            header.base,     header.kind,   header.level,
            header.begin,    header.end(),  size_of(config_.record(header.id)),
            header.raw_bytes};
    const auto old = index_->find(header.id);
    row.heat = old ? old->heat : heat;
    row.last_used = old ? old->last_used : config_.clock();
    row.pinned = header.kind == Kind::conversation || (old && old->pinned);
    index_->erase(header.id);
    index_->insert(row, header.edge());
}

bool Transaction::make_room(uint64_t bytes, const Spared &spared, double most_heat) {
    const uint64_t needed = bytes ? round_up(bytes, kBlockBytes) + kGrowthBytes : 0;
    if (needed > capacity_) {
        return false;
    }
    while (config_.usage(*index_) + needed > capacity_) {
        const auto victim = index_->victim(spared, most_heat);
        if (!victim) {
            return false;
        }
        erase(victim->id);
    }
    return true;
}

void Transaction::put(const Record &record, double heat) {
    const Path path = config_.record(record.header.id);
    try {
        read_header(path);
    } catch (const Error &error) {
        if (!error.is_loss()) {
            throw;
        }
    }
    config_.files->replace(path, {record.framing(), record.payload}, true);
    enter(record.header, heat);
}

size_t Transaction::erase(const Digest &id) {
    std::vector<Digest> doomed{id};
    size_t count = 0;
    while (!doomed.empty()) {
        const Digest next = doomed.back();
        doomed.pop_back();
        for (const std::vector<Row> &rows : {index_->children(next), index_->deltas_of(next)}) {
            for (const Row &row : rows) {
                doomed.push_back(row.id);
            }
        }
        config_.files->remove(config_.record(next));
        config_.files->remove(config_.pin(next));
        count += index_->find(next).has_value();
        index_->erase(next);
    }
    return count;
}

void Transaction::remove_if_damaged(const Digest &id, const Check &check) {
    if (!index_->find(id)) {
        return; // evicted since the caller saw it
    }
    Record record;
    try {
        record = read_record(config_.record(id), check);
    } catch (const Error &error) {
        deal_with(id, error);
        return;
    }
    enter(record.header, config_.heat());
}

void Transaction::deal_with(const Digest &id, const Error &error) {
    if (!error.is_loss()) {
        findings_.skipped.push_back(not_used(id, error));
        return;
    }
    const size_t n_needing = std::max<size_t>(erase(id), 1) - 1;
    findings_.repairs.push_back(
        join("removed record ", id.hex(), " and the ", n_needing, " that needed it: ", error.what()));
}

void Transaction::set_pinned(Row row, bool pinned) {
    pinned ? config_.files->write(config_.pin(row.id), {}) : config_.files->remove(config_.pin(row.id));
    row.pinned = pinned;
    index_->update(row);
}

} // namespace kvseq::store
