// A thin wrapper of SQLite for the index. It owns the handles, and turns SQLite's result codes into exceptions:
// KVSEQ_ERR_BUSY, KVSEQ_ERR_IO, std::bad_alloc or IndexDamaged.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <type_traits>

struct sqlite3;
struct sqlite3_stmt;

namespace kvseq::store {

// The index is missing, or its content is wrong. It can be rebuilt from the records.
struct IndexDamaged : Error {
    explicit IndexDamaged(const std::string &why) : Error(KVSEQ_ERR_FORMAT, "the index is damaged: " + why) {}
};

// One connection. Destroying it rolls back a transaction that is still open.
class Database {
  public:
    enum class Access : uint8_t { read_only, read_write };

    // Opens a file that already exists. It may be empty.
    Database(const Path &path, Access access);

    // Runs statements that have no parameters, and discards their results.
    void execute(const char *sql);

    // Makes what was committed survive a power cut.
    void sync();

    // Throws KVSEQ_ERR_IO if a system call on the file has failed. Call this before concluding that the index is
    // damaged, because SQLite reports a read that fails with EIO as corruption.
    void require_no_system_error() const;

  private:
    friend class Statement;

    struct Closer {
        void operator()(sqlite3 *connection) const;
        void operator()(sqlite3_stmt *statement) const;
    };

    sqlite3_stmt *prepare(const std::string &sql);
    void require_ok(int code) const;
    [[noreturn]] void fail_with(int code) const;

    // The statements are declared last, so that they are finalized before the connection is closed.
    std::unique_ptr<sqlite3, Closer> connection_;
    std::map<std::string, std::unique_ptr<sqlite3_stmt, Closer>> statements_by_sql_;
};

// One execution of an SQL statement. The connection prepares each text once and reuses it, so two Statements with the
// same text must not exist at the same time.
class Statement {
  public:
    // Binds `values` to the parameters, in order. They are not copied, so they must outlive the statement.
    template <class... Values>
    Statement(Database &database, const std::string &sql, const Values &...values)
        : database_(database), handle_(database.prepare(sql)) {
        (bind_next(values), ...);
    }
    ~Statement();
    Statement(const Statement &) = delete;
    Statement &operator=(const Statement &) = delete;

    // Advances to the next row of the result, and returns false if there is none.
    bool step();

    // Runs a statement that has no result.
    void run() { step(); }

    // Runs a query for one number. It returns 0 if the result has no row.
    double single_value();

    // These read a column of the current row.
    uint64_t integer(int column);
    double real(int column);
    std::string text(int column);
    Digest digest(int column);

  private:
    template <class T> void bind_next(const T &value) {
        ++n_bound_;
        if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
            bind(n_bound_, static_cast<int64_t>(value));
        } else {
            bind(n_bound_, value);
        }
    }
    void bind(int parameter, int64_t value);
    void bind(int parameter, double value);
    void bind(int parameter, const std::string &value);
    void bind(int parameter, const Digest &value);

    View blob(int column);

    Database &database_;
    sqlite3_stmt *handle_;
    int n_bound_ = 0;
};

} // namespace kvseq::store
