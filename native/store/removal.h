// Removing entries at the user's request, and pinning them so that eviction does not.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "store/record.h"
#include "store/store.h"

#include <cstdint>
#include <functional>

namespace kvseq::store {

// Pins or unpins a chunk or a checkpoint. Only leaves are evicted, so a pin protects the whole path to its record.
// Throws KVSEQ_ERR_ARGUMENT for any other id.
void pin(const Store &store, const Digest &id, bool pinned);

// A function that returns the payload for only the first `count` tokens of a chunk. It must decode to the same values
// as those tokens did before, because the chunk keeps its id.
using ShortenPayload = std::function<Bytes(const Record &record, uint32_t count)>;

// Cuts a chunk in memory down to its first `count` tokens, if it has more.
void cut(Record &record, uint32_t count, const ShortenPayload &shorten);

// Removes an entry. First this erases all that hangs from record `id` at position `from` or later. Then it works back
// towards the root, and removes every token that no other entry uses. Deltas whose base loses tokens go too, since they
// hold nearly the same text. Returns how many records were erased or shortened.
size_t remove(const Store &store, const Digest &id, uint32_t from, const ShortenPayload &shorten);

// Removes the records that were coded with a profile, and all that need them. Returns how many records that was.
size_t remove_with_profile(const Store &store, const Digest &profile);

// Removes every record, the statistics and the log. Other files stay. Returns how many records there were.
size_t purge(const Store &store);

} // namespace kvseq::store
