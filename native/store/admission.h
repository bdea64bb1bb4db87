// Who may evict whom. As in TinyLFU, a new record displaces only those that were used no more often than it was
// asked for. The index remembers, by a hash, how often a prefix was turned away, so one that keeps coming back gets in.
#pragma once

#include "store/transaction.h"

namespace kvseq::store {

// Names the first `count` tokens of a prompt, however they are coded.
Digest prefix_key(const Digest &identity, const Tokens &tokens, size_t count);

// The heat after one more visit of that heat.
double add_heat(double heat, double visit);

// Makes room for a record and writes it, or returns false. `earlier_bytes` are those of its prompt that were just
// stored. A prompt that is being warmed may displace anything, until it has taken half the store.
bool admit(Transaction &change, const Record &record, const Digest &key, const Spared &spared, uint64_t earlier_bytes);

void count_refusals(Transaction &change, const std::vector<Digest> &keys);

} // namespace kvseq::store
