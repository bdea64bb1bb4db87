#include "codec/lossy/decode.h"

#include "codec/lossy/coding_model.h"
#include "codec/lossy/lossy_decoder.h"
#include "codec/lossy/reference_rows.h"
#include "codec/lossy/section.h"

#include <algorithm>

namespace kvseq::codec::lossy {

void decode(const Chain &chain, const DecodeJob &job) {
    const Payload &header = chain.payloads[0];
    const CodingModel model = CodingModel::read(header, job.profiles);
    require_chunk_shape(model.geometry.fits(job.out));

    const size_t n_context_chunks = std::count_if(chain.chunks.begin(), chain.chunks.end(),
                                                  [&](const ChunkView &chunk) { return chunk.begin < job.out.begin; });
    Reconstructor reconstructor(model.method(), model.geometry, model.summary_width(), job.out, job.tokens,
                                RowLayout(chain.ranges(), n_context_chunks), job.pool);
    check_side_information(job.side_information, model.profile.get(), std::max(job.out.begin, chain.chunks[0].begin),
                           chain.chunks.back().used_end());
    if (job.side_information) {
        reconstructor.use_side_information(*job.side_information, model.profile->draft);
    }
    LossyDecoder decoder(std::move(reconstructor));

    ReferenceDecoder references(model, header, job.out, job.tokens, job.pool);
    references.add_chunks(chain);

    const size_t n_stages = model.geometry.n_stages();
    for (size_t stage = 0; stage < n_stages; ++stage) {
        check_stop(job.stop);
        ReferenceRows reference_rows = references.decode_stage(stage);
        decoder.decode_stage(stage, model.maps(stage), chain.sections_at(stage, n_stages), std::move(reference_rows));
    }
}

void check(const ChunkView &chunk, const Payload &payload, const ProfileSource &profiles) {
    const CodingModel model = CodingModel::read(payload, profiles);
    require_chunk_shape(payload.sections.size() == model.geometry.n_stages());
    for (size_t stage = 0; stage < payload.sections.size(); ++stage) {
        const Slice slice = model.geometry.slice(stage);
        const size_t n_head_steps = model.profile ? 0 : slice.n_parts();
        const Section section = Section::read(payload.sections[stage], payload.method, chunk.count);
        require_chunk_shape(section.width == slice.width() && section.head_steps.size() == n_head_steps);

        std::vector<int16_t> integers(chunk.count * section.width);
        entropy::decode_residuals(section.residuals, {chunk.count, section.width}, integers.data());
    }
}

Bytes shorten_section(const ChunkView &chunk, Method method, View section) {
    return Section::shorten(section, method, chunk.count, chunk.used);
}

} // namespace kvseq::codec::lossy
