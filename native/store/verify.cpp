#include "store/verify.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "store/index.h"
#include "store/lock.h"

#include <algorithm>
#include <string>
#include <vector>

namespace kvseq::store {
namespace {

// Returns the records that are missing or damaged, or that disagree with their rows. Those that are unreadable or
// unsupported are added to `findings`.
std::vector<Digest> find_suspects(const Config &config, const std::vector<Row> &rows, const PayloadCheck &check,
                                  Findings &findings) {
    std::vector<Digest> suspects;
    for (const Row &row : rows) {
        try {
            const Header header = read_record(config.record(row.id), check).header;
            const bool is_raw = header.coding == Coding::raw;
            if (header.end() != row.end || header.level != row.level || header.kind != row.kind ||
                is_raw != row.is_raw) {
                suspects.push_back(row.id);
            }
        } catch (const Error &error) {
            if (error.is_loss()) {
                suspects.push_back(row.id);
            } else {
                findings.skipped.push_back(skipped_record_message(row.id, error));
            }
        }
    }
    return suspects;
}

void add_findings(Findings &all, const Findings &more) {
    all.repairs.insert(all.repairs.end(), more.repairs.begin(), more.repairs.end());
    all.skipped.insert(all.skipped.end(), more.skipped.begin(), more.skipped.end());
}

void remove_duplicates(std::vector<std::string> &messages) {
    std::sort(messages.begin(), messages.end());
    messages.erase(std::unique(messages.begin(), messages.end()), messages.end());
}

} // namespace

VerifyReport verify(const Store &store, const PayloadCheck &check) {
    VerifyReport report;
    if (is_missing(store.config().first_folder())) {
        return report;
    }

    // Reading everything can take minutes, so it is done without the lock. Only the suspects are read again with it.
    std::vector<Row> rows;
    store.query([&](Index &index) { rows = index.all(); });
    report.n_records = rows.size();
    const std::vector<Digest> suspects = find_suspects(store.config(), rows, check, report);

    const auto remove_damaged = [&](Transaction &change) {
        for (const Digest &id : suspects) {
            change.remove_if_damaged(id, check);
        }
    };
    add_findings(report, store.change_quietly(remove_damaged, Reconcile::if_needed, WriterLock::kLongTimeoutSeconds));

    const auto only_reconcile = [](Transaction &) {};
    add_findings(report, store.change_quietly(only_reconcile, Reconcile::always, WriterLock::kLongTimeoutSeconds));

    // More than one of these passes can meet the same unusable file.
    remove_duplicates(report.skipped);
    return report;
}

} // namespace kvseq::store
