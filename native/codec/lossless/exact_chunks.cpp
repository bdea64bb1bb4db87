#include "codec/lossless/exact_chunks.h"

#include "base/buffer.h"
#include "codec/lossless/exact_rows.h"

namespace kvseq::codec {
namespace {

// As few as keep every thread busy: until they are done, these are held both raw and coded.
size_t tensors_per_batch(size_t n_chunks, const Pool &pool) { return count_of(4 * pool.size(), n_chunks); }

// One tensor's sections, as blocks, in pages of their own that are freed as the sections are taken.
class TensorSections {
  public:
    // Empties the sections.
    TensorSections(Bytes *sections, size_t count) {
        size_t size = 0;
        for (size_t i = 0; i < count; ++i) {
            size += block_size(sections[i].size());
        }
        blocks_ = Buffer<uint8_t>(size);
        uint8_t *at = blocks_.data();
        for (size_t i = 0; i < count; ++i) {
            Writer length;
            length.varint(sections[i].size());
            at = std::copy(length.bytes.begin(), length.bytes.end(), at);
            at = std::copy(sections[i].begin(), sections[i].end(), at);
            sections[i] = Bytes();
        }
    }

    size_t size() const { return blocks_.size(); }

    View next_block() const {
        const uint8_t *start = blocks_.data() + taken_;
        Reader in({start, size() - taken_});
        in.block();
        return {start, in.offset()};
    }

    void move_next_block(Writer &out) {
        const View block = next_block();
        out.raw(block);
        taken_ += block.size;
        release_pages({blocks_.data(), taken_});
    }

  private:
    static size_t block_size(size_t size) { return count_of(bit_width(size | 1), 7) + size; }

    Buffer<uint8_t> blocks_;
    size_t taken_ = 0;
};

std::vector<TensorSections> encode_tensors(const state::Kv &kv, size_t n_chunks, Pool &pool,
                                           const ReleaseInput &release) {
    const size_t n_tensors = count_exact_sections(kv.shape), batch = tensors_per_batch(n_chunks, pool);
    std::vector<TensorSections> tensors;
    for (size_t first = 0; first < n_tensors; first += batch) {
        const size_t last = std::min(first + batch, n_tensors);
        std::vector<Bytes> sections((last - first) * n_chunks);
        pool.each(sections.size(), [&](size_t task) {
            const size_t begin = task % n_chunks * kChunkTokens;
            const size_t count = std::min<size_t>(kChunkTokens, kv.n_tokens - begin);
            sections[task] = ExactRows::from(kv, first + task / n_chunks, begin, count).encode(count);
        });
        for (size_t i = first; i < last; ++i) {
            if (release) {
                release({kv.data[i], size_t{kv.n_tokens} * kv.shape.tensors[i].row_bytes});
            }
            tensors.emplace_back(&sections[(i - first) * n_chunks], n_chunks);
        }
    }
    return tensors;
}

} // namespace

void write_exact_chunks(Writer &out, const state::Kv &kv, Pool &pool, const ReleaseInput &release) {
    const size_t n_chunks = count_of(kv.n_tokens, kChunkTokens);
    std::vector<TensorSections> tensors = encode_tensors(kv, n_chunks, pool, release);

    const Bytes header = Payload().write(); // all of a lossless payload that comes before its sections
    size_t most = out.bytes.size() + n_chunks * (kMostVarintBytes + header.size());
    for (const TensorSections &tensor : tensors) {
        most += tensor.size();
    }
    out.bytes.reserve(most);
    for (size_t chunk = 0; chunk < n_chunks; ++chunk) {
        size_t size = header.size();
        for (const TensorSections &tensor : tensors) {
            size += tensor.next_block().size;
        }
        out.varint(size);
        out.raw(header);
        for (TensorSections &tensor : tensors) {
            tensor.move_next_block(out);
        }
    }
}

void read_exact_chunks(const Chain &chunks, const state::Kv &out, Pool &pool, const ReleaseInput &release) {
    const size_t n_tensors = count_exact_sections(out.shape), n_chunks = chunks.chunks.size();
    const size_t batch = tensors_per_batch(n_chunks, pool);
    for (size_t first = 0; first < n_tensors; first += batch) {
        const size_t last = std::min(first + batch, n_tensors);
        pool.each((last - first) * n_chunks, [&](size_t task) {
            const size_t chunk = task % n_chunks, tensor = first + task / n_chunks;
            decode_exact_section(chunks.chunks[chunk], chunks.payloads[chunk].sections, tensor, out);
        });
        for (size_t chunk = 0; release && chunk < n_chunks; ++chunk) {
            const View from = chunks.payloads[chunk].sections[0], to = chunks.payloads[chunk].sections[last - 1];
            release({from.data, static_cast<size_t>(to.data - from.data) + to.size});
        }
    }
}

} // namespace kvseq::codec
