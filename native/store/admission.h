// Decides whether a new record may evict old ones.
//
// As in TinyLFU, a new record displaces only records that were used no more often than it has been asked for. So a
// flood of one-off prompts cannot evict a prefix that many share. The index remembers, by a hash, how often each prefix
// was refused, so a prefix that keeps coming back does get in.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "store/index.h"
#include "store/record.h"
#include "store/transaction.h"

#include <cstdint>
#include <vector>

namespace kvseq::store {

// Returns the key under which refusals of the first `count` tokens are counted. Unlike a record's id, it does not
// depend on how their KV was coded.
Digest prefix_key(const Digest &identity, const Tokens &tokens, size_t count);

// Makes room for a record and writes it, or returns false if it is refused. `key` is the prefix_key() of the record's
// end, and `earlier_bytes` is how much of the same prompt was stored just before.
//
// With Config::is_warming, a prompt may displace records of any heat, until it has taken half the store.
bool admit(Transaction &change, const Record &record, const Digest &key, const ProtectedIds &spared,
           uint64_t earlier_bytes);

// Counts one more refusal of each of these prefixes, which raises its chance the next time.
void count_refusals(Transaction &change, const std::vector<Digest> &keys);

} // namespace kvseq::store
