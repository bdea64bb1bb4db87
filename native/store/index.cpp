#include "store/index.h"

#include <cmath>
#include <sqlite3.h>

namespace kvseq::store {
namespace {

constexpr int kSchemaVersion = 1;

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

constexpr const char *kDiskBytes = "disk_bytes";

// SQLite reports a read that fails with EIO as corruption, and its integrity check does so whatever the error.
void require_readable_file(sqlite3 *db) {
    int system_error = 0;
    if (db && sqlite3_file_control(db, "main", SQLITE_FCNTL_LAST_ERRNO, &system_error) == SQLITE_OK && system_error) {
        fail(KVSEQ_ERR_IO, "cannot use the index: ", std::generic_category().message(system_error));
    }
}

[[noreturn]] void fail_with(sqlite3 *db, int code) {
    const std::string why = db ? sqlite3_errmsg(db) : sqlite3_errstr(code);
    require_readable_file(db);
    switch (code & 0xff) {
    case SQLITE_BUSY:
    case SQLITE_LOCKED:
        fail(KVSEQ_ERR_BUSY, "the index is busy");
    case SQLITE_NOMEM:
        throw std::bad_alloc();
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_CONSTRAINT:
    case SQLITE_ERROR: // the statements are fixed, so the schema is what is wrong
        throw IndexDamaged(why);
    default:
        fail(KVSEQ_ERR_IO, "cannot use the index: ", why);
    }
}

// log2 of chance of reuse * prefill saved / bytes, by the usual bits a value for how the record is coded. A
// record's own size would let a few percent outweigh hours of recency, and always doom a chat's short last turn.
double worth(const Row &row) {
    const double bits = row.raw_bytes == 0 ? 0.1 : row.profile ? 1 : row.level == Level::lossless ? 13 : 3;
    return row.heat - std::log2(bits);
}

// `children` counts the records that need one: those that hang from it, and its deltas.
std::string needing(const char *id) {
    return join("((SELECT count(*) FROM records WHERE parent = ", id,
                ") + (SELECT count(*) FROM records WHERE base > zeroblob(16) AND base = ", id, "))");
}

double blocks(uint64_t bytes) { return static_cast<double>(round_up(bytes, kBlockBytes)); }

} // namespace

class Index::Statement {
  public:
    // The values must outlive the statement.
    template <class... Values>
    Statement(Index &index, const std::string &sql, const Values &...values)
        : db_(index.db_), handle_(index.prepared_[sql]) {
        if (const int code = handle_ ? SQLITE_OK : sqlite3_prepare_v2(db_, sql.c_str(), -1, &handle_, nullptr)) {
            fail_with(db_, code);
        }
        [[maybe_unused]] int place = 0;
        (bind(++place, values), ...);
    }
    ~Statement() { sqlite3_reset(handle_); }
    Statement(const Statement &) = delete;
    Statement &operator=(const Statement &) = delete;

    bool step() {
        const int code = sqlite3_step(handle_);
        if (code != SQLITE_ROW && code != SQLITE_DONE) {
            fail_with(db_, code);
        }
        return code == SQLITE_ROW;
    }

    template <class T = uint64_t> T integer(int column) {
        return static_cast<T>(sqlite3_column_int64(handle_, column));
    }
    double real(int column) { return sqlite3_column_double(handle_, column); }
    View blob(int column) {
        const void *data = sqlite3_column_blob(handle_, column);
        return {data, static_cast<size_t>(sqlite3_column_bytes(handle_, column))};
    }
    Digest name(int column) {
        const View bytes = blob(column);
        if (bytes.size != sizeof(Digest)) {
            throw IndexDamaged("a name has the wrong length");
        }
        return load<Digest>(bytes.data);
    }
    double first_value() { return step() ? real(0) : 0; }

  private:
    template <class T> void bind(int place, const T &value) {
        if constexpr (std::is_same_v<T, Digest>) {
            sqlite3_bind_blob(handle_, place, value.bytes.data(), sizeof value, SQLITE_STATIC);
        } else if constexpr (std::is_same_v<T, std::string>) {
            sqlite3_bind_text(handle_, place, value.c_str(), -1, SQLITE_STATIC);
        } else if constexpr (std::is_floating_point_v<T>) {
            sqlite3_bind_double(handle_, place, value);
        } else {
            sqlite3_bind_int64(handle_, place, static_cast<sqlite3_int64>(value));
        }
    }

    sqlite3 *db_;
    sqlite3_stmt *&handle_;
};

Index::Index(const Path &path, Mode mode) {
    if (is_missing(path)) {
        throw IndexDamaged("it is missing");
    }
    try {
        const int access = mode == Mode::read ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE;
        if (const int code = sqlite3_open_v2(path.c_str(), &db_, access, nullptr)) {
            fail_with(db_, code);
        }
        sqlite3_busy_timeout(db_, mode == Mode::read ? 1000 : 10000);
        if (mode == Mode::read) {
            execute("BEGIN");
        } else {
            // The store syncs, and marks unfinished changes, by itself. So SQLite needs no journal file,
            // and keeps readers out only while it copies pages.
            execute("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON;"
                    "PRAGMA cache_spill = OFF");
            // This writes, so it comes after: a journal file that a crash left would keep every reader out.
            execute(mode == Mode::create ? "PRAGMA auto_vacuum = FULL" : "");
            execute("BEGIN IMMEDIATE");
        }
        if (mode == Mode::create) {
            execute(kSchema);
        }
        const double version = Statement(*this, "PRAGMA user_version").first_value();
        if (version < 1) {
            throw IndexDamaged("it has no version");
        }
        require_supported("index version", static_cast<uint64_t>(version), kSchemaVersion);
    } catch (...) {
        close();
        throw;
    }
}

Index::~Index() { close(); }

void Index::close() {
    for (const auto &[sql, statement] : prepared_) {
        sqlite3_finalize(statement);
    }
    sqlite3_close(db_);
}

void Index::execute(const char *sql) {
    if (const int code = sqlite3_exec(db_, sql, nullptr, nullptr, nullptr)) {
        fail_with(db_, code);
    }
}

void Index::commit() { execute("COMMIT"); }

void Index::sync() {
    sqlite3_file *file = nullptr;
    sqlite3_file_control(db_, "main", SQLITE_FCNTL_FILE_POINTER, static_cast<void *>(&file));
    if (const int code = file->pMethods->xSync(file, SQLITE_SYNC_FULL)) {
        fail_with(db_, code);
    }
}

void Index::check() {
    Statement pages(*this, "PRAGMA integrity_check(1)");
    if (!pages.step() || pages.blob(0).text() != "ok") {
        require_readable_file(db_);
        throw IndexDamaged("its pages are inconsistent");
    }
    Statement total(*this, "SELECT total((bytes + ?1 - 1) / ?1 * ?1) FROM records", kBlockBytes);
    Statement miscounted(*this, "SELECT count(*) FROM records AS r "
                                "WHERE children != " +
                                    needing("r.id"));
    if (total.first_value() != number(kDiskBytes) || miscounted.first_value() != 0) {
        throw IndexDamaged("its totals are wrong");
    }
}

template <class... Values> std::vector<Row> Index::select(const char *clauses, const Values &...values) {
    const std::string columns = "SELECT id, parent, profile, kind, level, first, last, bytes, raw_bytes, heat, "
                                "last_used, pinned, base FROM records ";
    Statement query(*this, columns + clauses, values...);
    std::vector<Row> rows;
    while (query.step()) {
        if (query.integer(3) > static_cast<uint64_t>(Kind::conversation) ||
            query.integer(4) > static_cast<uint64_t>(Level::replay)) {
            throw IndexDamaged("a row is of an unknown kind");
        }
        rows.push_back({query.name(0), query.name(1), query.name(2), query.name(12), query.integer<Kind>(3),
                        query.integer<Level>(4), query.integer<uint32_t>(5), query.integer<uint32_t>(6),
                        query.integer(7), query.integer(8), query.real(9), query.real(10), query.integer<bool>(11)});
    }
    return rows;
}

namespace {
std::optional<Row> first_of(const std::vector<Row> &rows) {
    return rows.empty() ? std::nullopt : std::optional(rows[0]);
}
} // namespace

std::optional<Row> Index::find(const Digest &id) { return first_of(select("WHERE id = ?", id)); }
bool Index::is_leaf(const Digest &id) {
    return select("WHERE parent = ? AND kind = ? LIMIT 1", id, Kind::chunk).empty();
}
std::vector<Row> Index::on_edge(const Digest &edge) { return select("WHERE edge = ? ORDER BY level", edge); }
std::vector<Row> Index::of_kind(Kind kind) { return select("WHERE parent = ? AND kind = ?", Digest{}, kind); }
std::vector<Row> Index::all() { return select(""); }

std::vector<Row> Index::children(const Digest &parent, uint32_t from) {
    return select("WHERE parent = ? AND first >= ?", parent, from);
}

std::vector<Row> Index::deltas_of(const Digest &base) { return select("WHERE base > zeroblob(16) AND base = ?", base); }

std::vector<Row> Index::snapshots(const Digest &parent, uint32_t most, Level worst) {
    return select("WHERE parent = ? AND kind = ? AND first <= ? AND level <= ? ORDER BY first DESC, level", parent,
                  Kind::snapshot, most, worst);
}

std::vector<Row> Index::orphans() {
    return select(
        "AS r WHERE (parent != ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE id = r.parent AND last >= r.first)) "
        "OR (base != ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE id = r.base))",
        Digest{});
}

std::optional<Row> Index::victim(const Spared &spared, double most_heat) {
    return first_of(select("INDEXED BY by_worth WHERE children = 0 AND pinned = 0 AND id NOT IN (?, ?) AND heat <= ? "
                           "ORDER BY worth LIMIT 1",
                           spared[0], spared[1], most_heat));
}

uint64_t Index::disk_bytes() { return static_cast<uint64_t>(std::clamp(number(kDiskBytes), 0.0, 1e18)); }

uint64_t Index::own_bytes() {
    const auto pragma = [&](const char *name) { return Statement(*this, join("PRAGMA ", name)).first_value(); };
    return static_cast<uint64_t>((pragma("page_count") - pragma("freelist_count")) * pragma("page_size"));
}

void Index::insert(const Row &row, const Digest &edge) {
    Statement(*this, "INSERT INTO records VALUES (?1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, " + needing("?1") + ", ?)",
              row.id, row.parent, row.profile, row.kind, row.level, row.begin, row.end, row.bytes, row.raw_bytes,
              row.heat, row.last_used, row.pinned, edge, worth(row), row.base)
        .step();
    Statement(*this, "UPDATE records SET children = children + (id = ?1) + (id = ?2) WHERE id IN (?1, ?2)", row.parent,
              row.base)
        .step();
    set_number(kDiskBytes, number(kDiskBytes) + blocks(row.bytes));
}

void Index::update(const Row &row) {
    Statement(*this, "UPDATE records SET heat = ?, last_used = ?, pinned = ?, worth = ? WHERE id = ?", row.heat,
              row.last_used, row.pinned, worth(row), row.id)
        .step();
}

void Index::erase(const Digest &id) {
    if (const auto row = find(id)) {
        Statement(*this, "DELETE FROM records WHERE id = ?", id).step();
        Statement(*this, "UPDATE records SET children = children - (id = ?1) - (id = ?2) WHERE id IN (?1, ?2)",
                  row->parent, row->base)
            .step();
        set_number(kDiskBytes, number(kDiskBytes) - blocks(row->bytes));
    }
}

std::map<std::string, double> Index::numbers() {
    std::map<std::string, double> all;
    for (Statement query(*this, "SELECT name, value FROM numbers"); query.step();) {
        all[query.blob(0).text()] = query.real(1);
    }
    return all;
}

double Index::number(const std::string &name) {
    return Statement(*this, "SELECT value FROM numbers WHERE name = ?", name).first_value();
}

void Index::set_number(const std::string &name, double value) {
    Statement(*this, "INSERT OR REPLACE INTO numbers VALUES (?, ?)", name, value).step();
}

void Index::trim_numbers(const std::string &prefix, size_t count) {
    const std::string pattern = prefix + "*";
    Statement(*this,
              "DELETE FROM numbers WHERE name IN "
              "(SELECT name FROM numbers WHERE name GLOB ? ORDER BY value DESC LIMIT -1 OFFSET ?)",
              pattern, count)
        .step();
}

void Index::clear_numbers() { Statement(*this, "DELETE FROM numbers WHERE name != ?", std::string(kDiskBytes)).step(); }

} // namespace kvseq::store
