// Checking a whole store, for `kvseq cache verify`.
#pragma once

#include "store/record.h"
#include "store/store.h"
#include "store/transaction.h"

#include <cstddef>

namespace kvseq::store {

// What verify() repaired and skipped.
struct VerifyReport : Findings {
    // How many records the store had before the repairs.
    size_t n_records = 0;
};

// Reads every record in full and calls `check` on it, removes those that are damaged, and reconciles the index with the
// files. Records that are unreadable or unsupported are reported, and left as they are.
VerifyReport verify(const Store &store, const PayloadCheck &check);

} // namespace kvseq::store
