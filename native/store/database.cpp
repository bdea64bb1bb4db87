#include "store/database.h"

#include <new>
#include <sqlite3.h>
#include <system_error>

namespace kvseq::store {
namespace {

// These are how long to wait for SQLite's own locks. A reader is a lookup that a host is waiting for, so it gives up
// sooner than a writer.
constexpr int kReaderBusyTimeoutMs = 1000;
constexpr int kWriterBusyTimeoutMs = 10000;

// The low byte of an extended result code is the primary code.
constexpr int kPrimaryCodeMask = 0xff;

} // namespace

void Database::Closer::operator()(sqlite3 *connection) const { sqlite3_close(connection); }

void Database::Closer::operator()(sqlite3_stmt *statement) const { sqlite3_finalize(statement); }

Database::Database(const Path &path, Access access) {
    if (is_missing(path)) {
        throw IndexDamaged("it is missing");
    }
    const bool is_reader = access == Access::read_only;
    const int flags = is_reader ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE;
    sqlite3 *connection = nullptr;
    const int code = sqlite3_open_v2(path.c_str(), &connection, flags, nullptr);
    connection_.reset(connection); // Even a failure gives a handle, which holds the reason and must be closed.
    require_ok(code);
    sqlite3_busy_timeout(connection, is_reader ? kReaderBusyTimeoutMs : kWriterBusyTimeoutMs);
}

void Database::execute(const char *sql) { require_ok(sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr)); }

void Database::sync() {
    sqlite3_file *file = nullptr;
    sqlite3_file_control(connection_.get(), "main", SQLITE_FCNTL_FILE_POINTER, static_cast<void *>(&file));
    require_ok(file->pMethods->xSync(file, SQLITE_SYNC_FULL));
}

void Database::require_no_system_error() const {
    if (!connection_) {
        return;
    }
    int system_error = 0;
    const int code = sqlite3_file_control(connection_.get(), "main", SQLITE_FCNTL_LAST_ERRNO, &system_error);
    if (code == SQLITE_OK && system_error != 0) {
        fail(KVSEQ_ERR_IO, "cannot use the index: ", std::generic_category().message(system_error));
    }
}

sqlite3_stmt *Database::prepare(const std::string &sql) {
    std::unique_ptr<sqlite3_stmt, Closer> &cached = statements_by_sql_[sql];
    if (!cached) {
        sqlite3_stmt *prepared = nullptr;
        require_ok(sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &prepared, nullptr));
        cached.reset(prepared);
    }
    return cached.get();
}

void Database::require_ok(int code) const {
    if (code != SQLITE_OK) {
        fail_with(code);
    }
}

void Database::fail_with(int code) const {
    const std::string why = connection_ ? sqlite3_errmsg(connection_.get()) : sqlite3_errstr(code);
    require_no_system_error();
    switch (code & kPrimaryCodeMask) {
    case SQLITE_BUSY:
    case SQLITE_LOCKED:
        fail(KVSEQ_ERR_BUSY, "the index is busy");
    case SQLITE_NOMEM:
        throw std::bad_alloc();
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_CONSTRAINT:
    case SQLITE_ERROR: // Our statements are fixed, so an error in one means that the file has the wrong schema.
        throw IndexDamaged(why);
    default:
        fail(KVSEQ_ERR_IO, "cannot use the index: ", why);
    }
}

Statement::~Statement() { sqlite3_reset(handle_); }

bool Statement::step() {
    const int code = sqlite3_step(handle_);
    if (code != SQLITE_ROW && code != SQLITE_DONE) {
        database_.fail_with(code);
    }
    return code == SQLITE_ROW;
}

double Statement::single_value() { return step() ? real(0) : 0; }

uint64_t Statement::integer(int column) { return static_cast<uint64_t>(sqlite3_column_int64(handle_, column)); }

double Statement::real(int column) { return sqlite3_column_double(handle_, column); }

std::string Statement::text(int column) { return blob(column).text(); }

Digest Statement::digest(int column) {
    const View bytes = blob(column);
    if (bytes.size != sizeof(Digest)) {
        throw IndexDamaged("an id has the wrong length");
    }
    return load<Digest>(bytes.data);
}

View Statement::blob(int column) {
    // SQLite requires this order: fetching the bytes may convert the value, which changes its size.
    const void *data = sqlite3_column_blob(handle_, column);
    const auto size = static_cast<size_t>(sqlite3_column_bytes(handle_, column));
    return {data, size};
}

void Statement::bind(int parameter, int64_t value) { sqlite3_bind_int64(handle_, parameter, value); }

void Statement::bind(int parameter, double value) { sqlite3_bind_double(handle_, parameter, value); }

void Statement::bind(int parameter, const std::string &value) {
    sqlite3_bind_text(handle_, parameter, value.c_str(), -1, SQLITE_STATIC);
}

void Statement::bind(int parameter, const Digest &value) {
    sqlite3_bind_blob(handle_, parameter, value.bytes.data(), sizeof value, SQLITE_STATIC);
}

} // namespace kvseq::store
