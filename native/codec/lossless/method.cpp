#include "codec/lossless/method.h"

#include "codec/lossless/exact_rows.h"

namespace kvseq::codec::lossless {

std::vector<EncodedChunk> encode(const EncodeJob &job) {
    const std::vector<ChunkRange> ranges = cut_into_chunks(job.begin, job.end, job.params.cuts);
    const size_t n_tensors = count_exact_sections(job.kv.shape);
    std::vector<std::vector<Bytes>> sections_by_chunk(ranges.size(), std::vector<Bytes>(n_tensors));
    job.pool.each(ranges.size() * n_tensors, [&](size_t task) {
        check_stop(job.stop);
        const size_t chunk = task / n_tensors;
        const size_t tensor = task % n_tensors;
        const ChunkRange &range = ranges[chunk];
        const ExactRows rows = ExactRows::from(job.kv, tensor, range.begin, range.count);
        sections_by_chunk[chunk][tensor] = rows.encode(range.count);
    });

    Payload header;
    header.method = Method::lossless;
    std::vector<EncodedChunk> chunks;
    for (size_t chunk = 0; chunk < ranges.size(); ++chunk) {
        chunks.push_back(assemble_chunk(ranges[chunk], header, sections_by_chunk[chunk]));
        sections_by_chunk[chunk].clear(); // so that only one chunk is ever held twice
    }
    return chunks;
}

void decode(const Chain &chain, const DecodeJob &job) {
    const size_t n_tensors = count_exact_sections(job.out.shape);
    const size_t n_chunks = chain.chunks.size();
    // The tasks go tensor by tensor, which is the order of the output's bytes.
    job.pool.each(n_tensors * n_chunks, [&](size_t task) {
        check_stop(job.stop);
        const size_t tensor = task / n_chunks;
        const size_t chunk = task % n_chunks;
        if (chain.chunks[chunk].begin >= job.out.begin) {
            decode_exact_section(chain.chunks[chunk], chain.payloads[chunk].sections, tensor, job.out);
        }
    });
}

void check(const ChunkView &chunk, const Payload &payload, uint64_t token_bytes) {
    uint64_t row_bytes = 0;
    for (const View &section : payload.sections) {
        row_bytes += ExactRows::decode(section, chunk.count).row_bytes;
    }
    require_chunk_shape(row_bytes == token_bytes);
}

Bytes shorten_section(const ChunkView &chunk, View section) {
    return ExactRows::decode(section, chunk.count).encode(chunk.used);
}

} // namespace kvseq::codec::lossless
