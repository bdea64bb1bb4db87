#include "store/index.h"

#include "base/bytes.h"
#include "base/error.h"

#include <algorithm>
#include <cmath>

namespace kvseq::store {
namespace {

constexpr int kSchemaVersion = 1;

// The columns `first` and `last` hold Row::begin and Row::end. Three others are not in Row:
//   edge      is Header::edge().
//   worth     is worth_of() the row. Eviction takes the lowest first.
//   children  counts the records that need this one: those that hang from it, and its deltas.
//
// The index by_base leaves out the many records without a base. SQLite uses it only for a query that repeats its
// condition, which is why `base > zeroblob(16)` appears below.
constexpr const char *kSchema = R"(
    PRAGMA user_version = 1;
    CREATE TABLE records (
        id BLOB PRIMARY KEY, parent BLOB, profile BLOB, kind INTEGER, level INTEGER, first INTEGER, last INTEGER,
        bytes INTEGER, raw_bytes INTEGER, heat REAL, last_used REAL, pinned INTEGER,
        edge BLOB, worth REAL, children INTEGER, base BLOB) WITHOUT ROWID;
    CREATE INDEX by_base ON records (base) WHERE base > zeroblob(16);
    CREATE INDEX by_edge ON records (edge);
    CREATE INDEX by_parent ON records (parent, kind, first);
    CREATE INDEX by_worth ON records (worth) WHERE children = 0 AND pinned = 0;
    CREATE TABLE numbers (name TEXT PRIMARY KEY, value REAL) WITHOUT ROWID;
)";

// This comes with the first entry: the first release's index lacks it, and the least cap has no room for it before.
// Queries repeat its condition too.
constexpr const char *kAddRawIndex = "CREATE INDEX IF NOT EXISTS raw ON records (bytes) WHERE kind = 5";
static_assert(stored_kind(Kind::chunk, Coding::raw) == 5);

// This comes with the first request, for the same reasons.
constexpr const char *kAddRequestLog = "CREATE TABLE IF NOT EXISTS requests (number INTEGER PRIMARY KEY, line TEXT)";

// This number is kept equal to the size of all the records, so that eviction need not add them up.
constexpr const char *kRecordBytesName = "disk_bytes";

constexpr const char *kSelectRows = "SELECT id, parent, profile, kind, level, first, last, bytes, raw_bytes, heat, "
                                    "last_used, pinned, base FROM records ";

// Reads the current row of a query that starts with kSelectRows.
Row read_row(Statement &query) {
    enum Column { id, parent, profile, kind, level, first, last, bytes, raw_bytes, heat, last_used, pinned, base };
    if (query.integer(Column::kind) > kMaxStoredKind ||
        query.integer(Column::level) > static_cast<uint64_t>(kMaxRecordLevel)) {
        throw IndexDamaged("a row has an unknown kind or level");
    }
    Row row;
    row.id = query.digest(Column::id);
    row.parent = query.digest(Column::parent);
    row.profile = query.digest(Column::profile);
    row.base = query.digest(Column::base);
    const auto [row_kind, coding] = parse_stored_kind(query.integer(Column::kind));
    row.kind = row_kind;
    row.is_raw = coding == Coding::raw;
    row.level = static_cast<Level>(query.integer(Column::level));
    row.begin = static_cast<uint32_t>(query.integer(Column::first));
    row.end = static_cast<uint32_t>(query.integer(Column::last));
    row.bytes = query.integer(Column::bytes);
    row.raw_bytes = query.integer(Column::raw_bytes);
    row.heat = query.real(Column::heat);
    row.last_used = query.real(Column::last_used);
    row.pinned = query.integer(Column::pinned) != 0;
    return row;
}

std::optional<Row> first_row(const std::vector<Row> &rows) {
    if (rows.empty()) {
        return std::nullopt;
    }
    return rows.front();
}

// Returns roughly how many bits each KV value takes in records that are coded as this one is.
double typical_bits_per_value(const Row &row) {
    constexpr double kWithoutKv = 0.1;
    constexpr double kCalibrated = 1;
    constexpr double kUncalibrated = 3;
    constexpr double kLossless = 13;
    if (row.raw_bytes == 0) {
        return kWithoutKv;
    }
    if (row.profile) {
        return kCalibrated;
    }
    return row.level == Level::lossless ? kLossless : kUncalibrated;
}

// Returns log2 of (chance of reuse * prefill saved / bytes), up to a constant.
//
// This uses the typical size for the way the record is coded. With the record's own size, a difference of a few percent
// would outweigh hours of recency, and the short last turn of a chat would always be evicted first.
double worth_of(const Row &row) { return row.heat - std::log2(typical_bits_per_value(row)); }

// Returns an SQL expression for what the `children` column should hold. `id` is an SQL expression too.
std::string count_dependents_sql(const char *id) {
    return join("((SELECT count(*) FROM records WHERE parent = ", id,
                ") + (SELECT count(*) FROM records WHERE base > zeroblob(16) AND base = ", id, "))");
}

double bytes_on_disk(const Row &row) { return static_cast<double>(round_up(row.bytes, kBlockBytes)); }

Database::Access access_for(Index::Mode mode) {
    return mode == Index::Mode::read ? Database::Access::read_only : Database::Access::read_write;
}

} // namespace

Row Row::from(const Header &header) {
    Row row;
    row.id = header.id;
    row.parent = header.parent;
    row.profile = header.profile;
    row.base = header.base;
    row.kind = header.kind;
    row.level = header.level;
    row.is_raw = header.coding == Coding::raw;
    row.begin = header.begin;
    row.end = header.end();
    return row;
}

Index::Index(const Path &path, Mode mode) : database_(path, access_for(mode)) {
    if (mode == Mode::read) {
        database_.execute("BEGIN");
    } else {
        begin_writing(mode);
    }
    check_version();
}

void Index::begin_writing(Mode mode) {
    // A Transaction syncs the file and marks unfinished changes by itself. So SQLite needs no journal file, and with no
    // spilling it locks readers out only while it commits. secure_delete overwrites what is deleted.
    database_.execute("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON;"
                      "PRAGMA cache_spill = OFF");
    if (mode == Mode::create) {
        // This pragma writes to the file, so it must follow the change of journal mode. Otherwise a crash could leave a
        // journal file, which would lock every reader out.
        database_.execute("PRAGMA auto_vacuum = FULL");
    }
    database_.execute("BEGIN IMMEDIATE");
    if (mode == Mode::create) {
        database_.execute(kSchema);
    }
}

void Index::check_version() {
    const double version = pragma("user_version");
    if (version < 1) {
        throw IndexDamaged("it has no version");
    }
    require_supported("index version", static_cast<uint64_t>(version), kSchemaVersion);
}

double Index::pragma(const char *name) { return Statement(database_, join("PRAGMA ", name)).single_value(); }

void Index::commit() { database_.execute("COMMIT"); }

void Index::sync() { database_.sync(); }

void Index::check() {
    Statement integrity(database_, "PRAGMA integrity_check(1)");
    if (!integrity.step() || integrity.text(0) != "ok") {
        database_.require_no_system_error(); // The integrity check reports any failed read as corruption.
        throw IndexDamaged("its pages are inconsistent");
    }
    Statement total_bytes(database_, "SELECT total((bytes + ?1 - 1) / ?1 * ?1) FROM records", kBlockBytes);
    Statement n_miscounted(database_,
                           "SELECT count(*) FROM records AS r WHERE children != " + count_dependents_sql("r.id"));
    if (total_bytes.single_value() != number(kRecordBytesName) || n_miscounted.single_value() != 0) {
        throw IndexDamaged("its totals are wrong");
    }
}

template <class... Values> std::vector<Row> Index::select(const char *clauses, const Values &...values) {
    Statement query(database_, std::string(kSelectRows) + clauses, values...);
    std::vector<Row> rows;
    while (query.step()) {
        rows.push_back(read_row(query));
    }
    return rows;
}

std::optional<Row> Index::find(const Digest &id) { return first_row(select("WHERE id = ?", id)); }

bool Index::is_leaf(const Digest &id) {
    return select("WHERE parent = ? AND kind != ? LIMIT 1", id, Kind::checkpoint).empty();
}

bool Index::has_chunk_at(const Digest &parent, uint32_t position) {
    return !select("WHERE parent = ? AND kind != ? AND first = ? LIMIT 1", parent, Kind::checkpoint, position).empty();
}

std::vector<Row> Index::on_edge(const Digest &edge) { return select("WHERE edge = ? ORDER BY level", edge); }

std::vector<Row> Index::children(const Digest &parent, uint32_t min_position) {
    return select("WHERE parent = ? AND first >= ?", parent, min_position);
}

std::vector<Row> Index::deltas_of(const Digest &base) { return select("WHERE base > zeroblob(16) AND base = ?", base); }

std::vector<Row> Index::checkpoints(const Digest &parent, uint32_t max_position, Level worst) {
    return select("WHERE parent = ? AND kind = ? AND first <= ? AND level <= ? ORDER BY first DESC, level", parent,
                  Kind::checkpoint, max_position, worst);
}

std::vector<Row> Index::of_kind(Kind kind) {
    const Digest no_parent;
    return select("WHERE parent = ? AND kind = ?", no_parent, kind);
}

std::vector<Row> Index::all() { return select(""); }

std::vector<Row> Index::raw_chunks() { return select("WHERE kind = 5"); }

std::vector<Row> Index::orphans() {
    const Digest none;
    return select(
        "AS r WHERE (parent != ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE id = r.parent AND last >= r.first)) "
        "OR (base != ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE id = r.base))",
        none);
}

std::optional<Row> Index::eviction_victim(const ProtectedIds &spared, double max_heat) {
    return first_row(select("INDEXED BY by_worth WHERE children = 0 AND pinned = 0 AND id NOT IN (?, ?) AND heat <= ? "
                            "ORDER BY worth LIMIT 1",
                            spared[0], spared[1], max_heat));
}

uint64_t Index::record_bytes() { return byte_count(kRecordBytesName); }

std::pair<uint64_t, uint64_t> Index::total_and_largest_raw_bytes() {
    const char *sql = "SELECT CAST(total(size) AS INTEGER), ifnull(max(size), 0) FROM "
                      "(SELECT (bytes + ?1 - 1) / ?1 * ?1 AS size FROM records WHERE kind = 5)";
    Statement query(database_, sql, kBlockBytes);
    query.step();
    return {query.integer(0), query.integer(1)};
}

uint64_t Index::own_bytes() {
    const double n_pages = pragma("page_count");
    const double n_free_pages = pragma("freelist_count"); // Committing gives these back.
    const double page_bytes = pragma("page_size");
    return static_cast<uint64_t>((n_pages - n_free_pages) * page_bytes);
}

void Index::insert(const Row &row, const Digest &edge) {
    if (row.is_in_trie()) {
        database_.execute(kAddRawIndex);
    }

    // A rebuild inserts rows in any order, so a new row may have dependents already.
    const std::string insert_row =
        "INSERT INTO records VALUES (?1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, " + count_dependents_sql("?1") + ", ?)";
    const uint8_t kind = stored_kind(row.kind, row.is_raw ? Coding::raw : Coding::predicted);
    Statement(database_, insert_row, row.id, row.parent, row.profile, kind, row.level, row.begin, row.end, row.bytes,
              row.raw_bytes, row.heat, row.last_used, row.pinned, edge, worth_of(row), row.base)
        .run();

    // A record that is both the parent and the base counts this row twice, as count_dependents_sql() does.
    const char *add_dependent = "UPDATE records SET children = children + (id = ?1) + (id = ?2) WHERE id IN (?1, ?2)";
    Statement(database_, add_dependent, row.parent, row.base).run();
    set_number(kRecordBytesName, number(kRecordBytesName) + bytes_on_disk(row));
}

void Index::update(const Row &row) {
    const char *sql = "UPDATE records SET heat = ?, last_used = ?, pinned = ?, worth = ? WHERE id = ?";
    Statement(database_, sql, row.heat, row.last_used, row.pinned, worth_of(row), row.id).run();
}

void Index::erase(const Digest &id) {
    const std::optional<Row> row = find(id);
    if (!row) {
        return;
    }
    Statement(database_, "DELETE FROM records WHERE id = ?", id).run();
    const char *drop_dependent = "UPDATE records SET children = children - (id = ?1) - (id = ?2) WHERE id IN (?1, ?2)";
    Statement(database_, drop_dependent, row->parent, row->base).run();
    set_number(kRecordBytesName, number(kRecordBytesName) - bytes_on_disk(*row));
}

bool Index::has_request_log() {
    return Statement(database_, "SELECT count(*) FROM sqlite_master WHERE name = 'requests'").single_value() > 0;
}

std::vector<std::string> Index::requests() {
    std::vector<std::string> lines;
    if (has_request_log()) {
        Statement query(database_, "SELECT line FROM requests ORDER BY number");
        while (query.step()) {
            lines.push_back(query.text(0));
        }
    }
    return lines;
}

void Index::add_request(const std::string &line) {
    database_.execute(kAddRequestLog);
    Statement(database_, "INSERT INTO requests (line) VALUES (?)", line).run();
}

void Index::trim_requests(size_t count) {
    if (count == 0) {
        database_.execute("DROP TABLE IF EXISTS requests");
    } else if (has_request_log()) {
        Statement(database_, "DELETE FROM requests WHERE number <= (SELECT max(number) FROM requests) - ?", count)
            .run();
    }
}

std::map<std::string, double> Index::numbers() {
    std::map<std::string, double> values;
    Statement query(database_, "SELECT name, value FROM numbers");
    while (query.step()) {
        values[query.text(0)] = query.real(1);
    }
    return values;
}

double Index::number(const std::string &name) {
    return Statement(database_, "SELECT value FROM numbers WHERE name = ?", name).single_value();
}

uint64_t Index::byte_count(const std::string &name) {
    constexpr double kMaxByteCount = 1e18; // Several of these still add up within 64 bits.
    return static_cast<uint64_t>(std::clamp(number(name), 0.0, kMaxByteCount));
}

void Index::set_number(const std::string &name, double value) {
    Statement(database_, "INSERT OR REPLACE INTO numbers VALUES (?, ?)", name, value).run();
}

void Index::clear_numbers() {
    const std::string kept_name = kRecordBytesName;
    Statement(database_, "DELETE FROM numbers WHERE name != ?", kept_name).run();
}

void Index::trim_numbers(const std::string &prefix, size_t count) {
    const char *sql = "DELETE FROM numbers WHERE name IN "
                      "(SELECT name FROM numbers WHERE name GLOB ? ORDER BY value DESC LIMIT -1 OFFSET ?)";
    const std::string pattern = prefix + "*";
    Statement(database_, sql, pattern, count).run();
}

} // namespace kvseq::store
