#include "store/transaction.h"

#include <chrono>
#include <set>

namespace kvseq::store {
namespace {

constexpr double kHalfLifeSeconds = 2 * 24 * 3600;
constexpr uint64_t kDefaultCap = uint64_t{20} << 30;
// What one more row can add to the index and to the folder, if every tree splits a page at once.
constexpr uint64_t kGrowthBytes = 12 * kBlockBytes;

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
    std::error_code unknown;
    const uint64_t free = std::filesystem::space(directory, unknown).available, used = usage(index);
    return std::max(unknown ? kDefaultCap : std::min(kDefaultCap, (free + used) / 4), used);
}

std::vector<std::string> Transaction::run(const Config &config, double patience, bool suspect,
                                          const std::function<void(Transaction &)> &change) {
    Files &files = *config.files;
    if (!is_present(config.folder())) {
        files.make_folder(config.directory);
        files.make_folder(config.folder());
    }
    const FileLock lock(config.folder() / "kvseq.lock", patience);
    suspect |= is_present(config.marker());
    files.write(config.marker(), {});
    files.sync(config.folder());

    std::vector<std::string> repairs;
    const auto attempt = [&](bool check) {
        Transaction transaction(config, repairs);
        transaction.open(check);
        change(transaction);
        files.sync(config.folder()); // the files are durable before the index points to them
        transaction.index().commit();
    };
    try {
        attempt(suspect);
    } catch (const IndexDamaged &) {
        attempt(true);
    }
    files.sync(config.index());
    files.remove(config.marker());
    return repairs;
}

void Transaction::open(bool suspect) {
    try {
        index_.emplace(config_.index(), Index::Mode::write);
        if (suspect) {
            index_->check();
            reconcile();
        }
    } catch (const IndexDamaged &damage) {
        const bool existed = is_present(config_.index());
        index_.reset();
        config_.files->remove(config_.index());
        config_.files->write(config_.index(), {});
        index_.emplace(config_.index(), Index::Mode::create);
        reconcile();
        if (existed || index_->disk_bytes()) {
            repairs_.push_back(join(damage.what(), "; rebuilt it"));
        }
    }
    capacity_ = config_.capacity(*index_);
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
            if (row && row.mapped().bytes == size_of(path)) {
                continue;
            }
            try {
                enter(read_header(path));
            } catch (const Error &error) {
                if (error.status() != KVSEQ_ERR_FORMAT) {
                    throw;
                }
                repairs_.push_back(join("removed record ", id->hex(), ": ", error.what()));
                erase(*id);
            }
        }
    }
    for (const auto &[id, row] : unseen) {
        if (const size_t erased = erase(id); erased > 1) {
            repairs_.push_back(join("record ", id.hex(), " is missing; removed the ", erased - 1, " that needed it"));
        }
    }
    for (const Row &row : index_->orphans()) {
        erase(row.id);
    }
    for (const Row &row : index_->all()) {
        const bool pinned = pins.erase(row.id) != 0;
        if (row.kind != Kind::conversation && pinned != row.pinned) {
            set_pinned(row, pinned);
        }
    }
    for (const Digest &id : pins) {
        config_.files->remove(config_.pin(id));
    }
}

void Transaction::enter(const Header &header) {
    Row row{header.id,       header.parent, header.profile,
            header.base,     header.kind,   header.level,
            header.begin,    header.end(),  size_of(config_.record(header.id)),
            header.raw_bytes};
    const auto old = index_->find(header.id);
    row.heat = old ? old->heat : config_.heat();
    row.last_used = old ? old->last_used : config_.clock();
    row.pinned = header.kind == Kind::conversation || (old && old->pinned);
    index_->erase(header.id);
    index_->insert(row, header.edge());
}

bool Transaction::make_room(uint64_t bytes, const Spared &spared, double hottest) {
    const uint64_t needed = bytes ? round_up(bytes, kBlockBytes) + kGrowthBytes : 0;
    if (needed > capacity_) {
        return false;
    }
    while (config_.usage(*index_) + needed > capacity_) {
        const auto victim = index_->victim(spared);
        if (!victim || victim->heat > hottest) {
            return false;
        }
        erase(victim->id);
    }
    return true;
}

void Transaction::put(const Record &record) {
    config_.files->replace(config_.record(record.header.id), {record.framing(), record.payload}, true);
    enter(record.header);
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

void Transaction::examine(const Digest &id) {
    if (!index_->find(id)) {
        return; // evicted since the caller saw it
    }
    Header header;
    try {
        header = read_record(config_.record(id)).header;
    } catch (const Error &error) {
        const size_t erased = erase(id);
        repairs_.push_back(
            join("removed record ", id.hex(), " and the ", erased - 1, " that needed it: ", error.what()));
        return;
    }
    enter(header);
}

void Transaction::set_pinned(Row row, bool pinned) {
    pinned ? config_.files->write(config_.pin(row.id), {}) : config_.files->remove(config_.pin(row.id));
    row.pinned = pinned;
    index_->update(row);
}

} // namespace kvseq::store
