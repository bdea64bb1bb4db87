#include "store/transaction.h"

#include "base/bytes.h"
#include "base/files.h"

#include <utility>

namespace kvseq::store {
namespace {

// If the index is unreadable or unsupported, this throws, and so the change touches nothing.
bool index_opens_undamaged(const Config &config) {
    try {
        const Index index(config.index(), Index::Mode::read);
        return true;
    } catch (const IndexDamaged &) {
        return false;
    }
}

// Throws if there is a file at `path` that may hold something of value, but that this process cannot use.
void require_replaceable(const Path &path) {
    try {
        read_header(path);
    } catch (const Error &error) {
        if (!error.is_loss()) {
            throw;
        }
    }
}

// The first release's index is copied, if there is one, to keep its counters and how much each entry was used.
void create_folder(const Config &config) {
    config.files->make_folder(config.folder());
    config.files->write(config.marker(), {}); // The copy may not match the records.
    if (is_present(config.first_index())) {
        config.files->write(config.index(), {InputFile(config.first_index()).read_all().view()});
    }
    config.files->sync(config.first_folder());
}

} // namespace

Findings Transaction::run(const Config &config, Reconcile when, const Body &body) {
    if (is_missing(config.folder())) {
        create_folder(config);
    }
    const bool is_index_damaged = !index_opens_undamaged(config);
    const bool was_cut_off = !is_missing(config.marker());
    if (is_index_damaged || was_cut_off || config.is_first_index_newer()) {
        when = Reconcile::always;
    }

    config.files->write(config.marker(), {});
    config.files->sync(config.folder());

    Findings findings;
    try {
        Transaction(config, findings).run_once(when, body);
    } catch (const IndexDamaged &) {
        Transaction(config, findings).run_once(Reconcile::always, body);
    }
    return findings;
}

void Transaction::run_once(Reconcile when, const Body &body) {
    open_index(when);
    capacity_ = config_.capacity(*index_);
    config_.update_peak_usage(*index_, capacity_);
    body(*this);
    commit();
}

void Transaction::open_index(Reconcile when) {
    try {
        index_.emplace(config_.index(), Index::Mode::write);
        if (when == Reconcile::always) {
            index_->check();
            reconcile();
        }
    } catch (const IndexDamaged &damage) {
        rebuild_index(damage);
    }
}

void Transaction::rebuild_index(const IndexDamaged &damage) {
    const bool index_existed = !is_missing(config_.index());
    index_.reset();
    config_.files->remove(config_.index());
    config_.files->write(config_.index(), {});
    index_.emplace(config_.index(), Index::Mode::create);
    reconcile();

    // A new store gets its first index in this way too, and that is not a repair.
    if (index_existed || index_->record_bytes() > 0) {
        findings_.repairs.push_back(join(damage.what(), "; rebuilt it"));
    }
}

void Transaction::commit() {
    Files &files = *config_.files;
    files.sync(config_.folder()); // The records must be durable before the index points to them.
    index_->commit();
    files.sync_with(config_.index(), [&] { index_->sync(); });
    if (!keeps_marker_) {
        files.remove(config_.marker());
    }
}

// Brings the index into line with the files in the folder.
void Transaction::reconcile() {
    std::map<Digest, Row> unmatched_rows;
    for (const Row &row : index_->all()) {
        unmatched_rows[row.id] = row;
    }
    std::set<Digest> pin_files = scan_folder(unmatched_rows);
    erase_rows_without_files(unmatched_rows);
    erase_orphans();
    reconcile_pins(std::move(pin_files));
}

// Removes leftover temporary files, and reconciles each record's file with its row, which it takes out of
// `unmatched_rows`. Returns the ids that have a pin file.
std::set<Digest> Transaction::scan_folder(std::map<Digest, Row> &unmatched_rows) {
    std::set<Digest> pin_files;
    for (const Path &path : config_.list_files()) {
        const std::optional<std::string> intended_name = final_name_of(path);
        const Path name = intended_name ? Path(*intended_name) : path;
        const std::optional<Digest> id = Digest::parse(name.stem().string());
        if (!id) {
            continue; // This is not a record or a pin, and may not be ours at all.
        }
        if (intended_name) {
            config_.files->remove(path);
        } else if (path == config_.pin(*id)) {
            pin_files.insert(*id);
        } else if (path == config_.record(*id)) {
            std::optional<Row> row;
            if (const auto extracted = unmatched_rows.extract(*id)) {
                row = extracted.mapped();
            }
            reconcile_record(*id, row);
        }
    }
    return pin_files;
}

// Gives a record's file a correct row. To save reading every file, an existing row is trusted if it has the right size.
void Transaction::reconcile_record(const Digest &id, const std::optional<Row> &row) {
    const Path path = config_.record(id);
    Header header;
    try {
        if (row && row->bytes == size_of(path)) {
            return;
        }
        header = read_header(path);
    } catch (const Error &error) {
        if (error.fault() == Fault::unreadable) {
            keeps_marker_ = true;
        }
        handle_fault(id, error);
        return;
    }
    write_row(header, config_.heat());
}

void Transaction::erase_rows_without_files(const std::map<Digest, Row> &rows) {
    for (const auto &[id, row] : rows) {
        const size_t n_erased = erase(id);
        // An eviction that was cut off leaves such a row too, so it is reported only if other records were lost by it.
        if (n_erased > 1) {
            findings_.repairs.push_back(
                join("record ", id.hex(), " is missing; removed the ", n_erased - 1, " that needed it"));
        }
    }
}

void Transaction::erase_orphans() {
    for (const Row &row : index_->orphans()) {
        if (!was_skipped(row.parent) && !was_skipped(row.base)) {
            erase(row.id);
        }
    }
}

// Pins exactly the rows that have a pin file, and removes the pin files that have no record.
void Transaction::reconcile_pins(std::set<Digest> pin_files) {
    for (const Row &row : index_->all()) {
        const bool has_pin_file = pin_files.erase(row.id) > 0;
        // A conversation is always pinned, and needs no file for that.
        if (row.kind != Kind::conversation && row.pinned != has_pin_file) {
            set_pinned(row, has_pin_file);
        }
    }
    for (const Digest &id : pin_files) {
        if (!was_skipped(id)) {
            config_.files->remove(config_.pin(id));
        }
    }
}

// Returns whether a record has a file but no row, because the file is unreadable or unsupported. The record may become
// usable again, so what needs it is kept.
bool Transaction::was_skipped(const Digest &id) { return id && !index_->find(id) && !is_missing(config_.record(id)); }

// Writes the row of a record whose file is in place. `heat` applies only if there was no row before.
void Transaction::write_row(const Header &header, double heat) {
    Row row = Row::from(header);
    row.bytes = size_of(config_.record(header.id));
    row.raw_bytes = header.raw_bytes;
    if (const std::optional<Row> old = index_->find(header.id)) {
        row.heat = old->heat;
        row.last_used = old->last_used;
        row.pinned = old->pinned;
    } else {
        row.heat = heat;
        row.last_used = config_.clock();
    }
    if (header.kind == Kind::conversation) {
        row.pinned = true;
    }
    index_->erase(header.id);
    index_->insert(row, header.edge());
}

// Erases a record that failed to read if its bytes are lost, and otherwise leaves it. Either way the user is told.
void Transaction::handle_fault(const Digest &id, const Error &error) {
    if (!error.is_loss()) {
        findings_.skipped.push_back(skipped_record_message(id, error));
        return;
    }
    const size_t n_erased = erase(id);
    const size_t n_dependents = n_erased > 0 ? n_erased - 1 : 0;
    findings_.repairs.push_back(
        join("removed record ", id.hex(), " and the ", n_dependents, " that needed it: ", error.what()));
}

bool Transaction::make_room(uint64_t bytes, const ProtectedIds &spared, double max_heat) {
    const uint64_t needed = bytes == 0 ? 0 : round_up(bytes, kBlockBytes) + kMaxOverheadBytes;
    if (needed > capacity_) {
        return false;
    }
    while (config_.usage(*index_) + needed > capacity_) {
        const std::optional<Row> victim = index_->eviction_victim(spared, max_heat);
        if (!victim) {
            return false;
        }
        erase(victim->id);
    }
    return true;
}

void Transaction::put(const Record &record, double heat) {
    const Path path = config_.record(record.header.id);
    require_replaceable(path);
    config_.files->replace(path, {record.framing(), record.payload}, /*durable=*/true);
    write_row(record.header, heat);
}

size_t Transaction::erase(const Digest &id) {
    size_t n_erased = 0;
    std::vector<Digest> pending{id};
    while (!pending.empty()) {
        const Digest next = pending.back();
        pending.pop_back();
        for (const Row &child : index_->children(next)) {
            pending.push_back(child.id);
        }
        for (const Row &delta : index_->deltas_of(next)) {
            pending.push_back(delta.id);
        }

        const Path pin = config_.pin(next);
        config_.files->remove(config_.record(next));
        config_.files->remove(pin);
        // There is no row if the file was never indexed, or if it was reached twice: as a child and as a delta.
        if (index_->find(next)) {
            ++n_erased;
        }
        index_->erase(next);
    }
    return n_erased;
}

void Transaction::remove_if_damaged(const Digest &id, const PayloadCheck &check) {
    if (!index_->find(id)) {
        return; // The record was evicted after the caller saw it.
    }
    Record record;
    try {
        record = read_record(config_.record(id), check);
    } catch (const Error &error) {
        handle_fault(id, error);
        return;
    }
    write_row(record.header, config_.heat());
}

void Transaction::set_pinned(Row row, bool pinned) {
    if (pinned) {
        config_.files->write(config_.pin(row.id), {});
    } else {
        config_.files->remove(config_.pin(row.id));
    }
    row.pinned = pinned;
    index_->update(row);
}

} // namespace kvseq::store
