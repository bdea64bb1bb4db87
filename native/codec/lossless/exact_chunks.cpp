#include "codec/lossless/exact_chunks.h"

#include "base/buffer.h"
#include "codec/lossless/exact_rows.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

// A batch has as few tensors as keep every thread busy, because until it is done they are held both raw and coded.
size_t tensors_per_batch(size_t n_chunks, const Pool &pool) {
    constexpr size_t kTasksPerThread = 4;
    return ceil_div(kTasksPerThread * pool.size(), n_chunks);
}

// One tensor's sections, one for each chunk, as blocks. They have pages of their own, which go back to the system as
// the blocks are taken. The heap would keep them.
class SectionQueue {
  public:
    // Empties the sections.
    SectionQueue(Bytes *sections, size_t count) {
        size_t total_bytes = 0;
        for (size_t i = 0; i < count; ++i) {
            total_bytes += length_prefix(sections[i]).size() + sections[i].size();
        }
        blocks_ = Buffer<uint8_t>(total_bytes);
        uint8_t *next = blocks_.data();
        for (size_t i = 0; i < count; ++i) {
            const Bytes prefix = length_prefix(sections[i]);
            next = std::copy(prefix.begin(), prefix.end(), next);
            next = std::copy(sections[i].begin(), sections[i].end(), next);
            sections[i] = Bytes();
        }
    }

    size_t total_bytes() const { return blocks_.size(); }

    // Gives the next block, with its length.
    View front() const {
        const uint8_t *start = blocks_.data() + n_bytes_taken_;
        Reader in({start, total_bytes() - n_bytes_taken_});
        in.block();
        return {start, in.offset()};
    }

    void move_front_to(Writer &out) {
        const View block = front();
        out.raw(block);
        n_bytes_taken_ += block.size;
        release_pages({blocks_.data(), n_bytes_taken_});
    }

  private:
    static Bytes length_prefix(const Bytes &section) {
        Writer out;
        out.varint(section.size());
        return std::move(out.bytes);
    }

    Buffer<uint8_t> blocks_;
    size_t n_bytes_taken_ = 0;
};

std::vector<SectionQueue> encode_tensors(const state::Kv &kv, size_t n_chunks, Pool &pool,
                                         const ReleaseInput &release) {
    const size_t n_tensors = count_exact_sections(kv.shape);
    const size_t batch_size = tensors_per_batch(n_chunks, pool);
    std::vector<SectionQueue> queues;
    for (size_t batch_begin = 0; batch_begin < n_tensors; batch_begin += batch_size) {
        const size_t batch_end = std::min(batch_begin + batch_size, n_tensors);
        std::vector<Bytes> sections((batch_end - batch_begin) * n_chunks);
        pool.each(sections.size(), [&](size_t task) {
            const size_t tensor = batch_begin + task / n_chunks;
            const size_t first_position = task % n_chunks * kChunkTokens;
            const size_t count = std::min<size_t>(kChunkTokens, kv.n_tokens - first_position);
            sections[task] = ExactRows::from(kv, tensor, first_position, count).encode(count);
        });

        for (size_t tensor = batch_begin; tensor < batch_end; ++tensor) {
            if (release) {
                release({kv.data[tensor], size_t{kv.n_tokens} * kv.shape.tensors[tensor].row_bytes});
            }
            queues.emplace_back(&sections[(tensor - batch_begin) * n_chunks], n_chunks);
        }
    }
    return queues;
}

// Releases each chunk's sections for the first `n_tensors` tensors. Starting from the first section each time also
// frees the pages that two batches share.
void release_sections(const Chain &chain, size_t n_tensors, const ReleaseInput &release) {
    for (const Payload &payload : chain.payloads) {
        const View first = payload.sections[0];
        const View last = payload.sections[n_tensors - 1];
        release({first.data, static_cast<size_t>(last.data - first.data) + last.size});
    }
}

} // namespace

void write_exact_chunks(Writer &out, const state::Kv &kv, Pool &pool, const ReleaseInput &release) {
    const size_t n_chunks = ceil_div(kv.n_tokens, kChunkTokens);
    std::vector<SectionQueue> queues = encode_tensors(kv, n_chunks, pool, release);

    // A lossless payload with no sections is what each payload starts with.
    const Bytes header = Payload().write();

    // Growing the output later would hold two copies of it.
    size_t max_bytes = out.bytes.size() + n_chunks * (kMaxVarintBytes + header.size());
    for (const SectionQueue &queue : queues) {
        max_bytes += queue.total_bytes();
    }
    out.bytes.reserve(max_bytes);

    for (size_t chunk = 0; chunk < n_chunks; ++chunk) {
        size_t payload_bytes = header.size();
        for (const SectionQueue &queue : queues) {
            payload_bytes += queue.front().size;
        }
        out.varint(payload_bytes);
        out.raw(header);
        for (SectionQueue &queue : queues) {
            queue.move_front_to(out);
        }
    }
}

void read_exact_chunks(const Chain &chain, const state::Kv &out, Pool &pool, const ReleaseInput &release) {
    const size_t n_tensors = count_exact_sections(out.shape);
    const size_t n_chunks = chain.chunks.size();
    const size_t batch_size = tensors_per_batch(n_chunks, pool);
    for (size_t batch_begin = 0; batch_begin < n_tensors; batch_begin += batch_size) {
        const size_t batch_end = std::min(batch_begin + batch_size, n_tensors);
        pool.each((batch_end - batch_begin) * n_chunks, [&](size_t task) {
            const size_t tensor = batch_begin + task / n_chunks;
            const size_t chunk = task % n_chunks;
            decode_exact_section(chain.chunks[chunk], chain.payloads[chunk].sections, tensor, out);
        });
        if (release) {
            release_sections(chain, batch_end, release);
        }
    }
}

} // namespace kvseq::codec
