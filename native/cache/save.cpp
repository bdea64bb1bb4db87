#include "cache/save.h"

#include "cache/save_checkpoints.h"
#include "cache/save_chunks.h"

namespace kvseq {

size_t Save::bytes() const {
    size_t sum = attention.size();
    for (const Checkpoint &checkpoint : checkpoints) {
        sum += checkpoint.state.size();
    }
    return sum;
}

uint32_t Save::first_message_end() const {
    const std::vector<size_t> ends = message_ends.positions_in(tokens);
    return ends.empty() ? std::max(tokens.size(), n_prompt) + 1 : ends.front();
}

void write_save(const PrefixCache &cache, const Save &save, const std::atomic<bool> &stop) {
    Pool pool(cache.resources().n_threads);
    RecordWriter writer(cache, save, pool, stop);
    const uint32_t first_new_position = save_chunks(writer, pool);
    save_checkpoints(writer, first_new_position, pool);
}

} // namespace kvseq
