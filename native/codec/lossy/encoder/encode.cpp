#include "codec/lossy/encoder/encode.h"

#include "codec/common/alignment.h"
#include "codec/common/rope.h"
#include "codec/lossy/coding_model.h"
#include "codec/lossy/encoder/ends.h"
#include "codec/lossy/encoder/lossy_encoder.h"
#include "codec/lossy/encoder/rate_control.h"
#include "codec/lossy/reference_rows.h"

namespace kvseq::codec::lossy {
namespace {

using Sections = std::vector<Bytes>; // of one chunk

// The last of the stored chunks that predict from one another. It is empty if none are stored.
Chain last_stored_chain(const EncodeJob &job) {
    std::vector<Chain> chains = Chain(job.earlier).independent_chains();
    return chains.empty() ? Chain() : std::move(chains.back());
}

CodingModel choose_model(const EncodeJob &job, const Chain &stored) {
    if (job.params.profile) {
        return {job.params.profile, job.params.profile->geometry};
    }
    // Only chunks with the same geometry can predict from one another, so the stored chunks' RoPE pairing is kept.
    // But one that was detected from very few tokens is a guess.
    constexpr uint32_t kMinTokensToTrustPairing = 32;
    const bool follows_uncalibrated = !stored.payloads.empty() && stored.payloads[0].method == Method::uncalibrated;
    if (follows_uncalibrated && job.begin >= kMinTokensToTrustPairing) {
        CodingModel model = CodingModel::read(stored.payloads[0], ProfileSource());
        require_chunk_shape(model.geometry.fits(job.kv));
        return model;
    }
    CodingModel model{nullptr, job.params.geometry};
    detect_pairing(model.geometry, job.kv, job.begin, job.end, job.pool);
    return model;
}

// The stored chunks that the new ones are predicted from, by the rule of Chain::independent_chains().
Chain choose_context(const EncodeJob &job, Chain stored, const Payload &common_header) {
    const bool starts_segment = job.begin % kSegmentTokens == 0;
    if (stored.chunks.empty() || starts_segment || !common_header.is_coded_like(stored.payloads[0])) {
        return {};
    }
    return stored;
}

// Each new chunk's payload, without its sections.
std::vector<Payload> make_headers(const EncodeJob &job, const RatePlan &plan, const Payload &common_header) {
    const DeltaReference *base = job.params.base.get();
    const Alignment alignment = base ? align(job.tokens, job.begin, job.end, base->tokens) : Alignment();

    std::vector<Payload> headers(plan.chunks.size(), common_header);
    for (size_t i = 0; i < headers.size(); ++i) {
        if (uses_profile(common_header.method)) {
            headers[i].step = plan.chunks[i].step;
        }
        headers[i].step_scales = plan.chunks[i].step_scales;
        if (common_header.method == Method::calibrated && job.params.rate_rules.finer_ends) {
            headers[i].ends = ends_near(job.params.ends, plan.chunks[i]);
        }
        if (base && alignment.shifts[i]) {
            headers[i].base_begin = base->chunks.at(0).begin;
            headers[i].base_end = base->tokens.size();
            headers[i].shift = *alignment.shifts[i];
        }
    }
    return headers;
}

LossyEncoder make_encoder(const EncodeJob &job, const CodingModel &model, const Chain &context, const RatePlan &plan) {
    std::vector<ChunkRange> ranges = context.ranges();
    ranges.insert(ranges.end(), plan.chunks.begin(), plan.chunks.end());
    Reconstructor reconstructor(model.method(), model.geometry, model.summary_width(), job.kv, job.tokens,
                                RowLayout(std::move(ranges), context.chunks.size()), job.pool);

    const SideInformation *side_information = job.params.side_information;
    check_side_information(side_information, model.profile.get(), job.begin, job.end);
    if (side_information) {
        reconstructor.use_side_information(*side_information, model.profile->draft);
    }
    return LossyEncoder(std::move(reconstructor), plan, job.params.rate_rules);
}

// Returns the sections of each new chunk.
std::vector<Sections> encode_stages(const EncodeJob &job, const CodingModel &model, const Chain &context,
                                    const RatePlan &plan, const std::vector<Payload> &headers) {
    ReferenceDecoder references(model, headers[0], job.kv, job.tokens, job.pool);
    references.add_chunks(context);
    for (size_t i = 0; i < headers.size(); ++i) {
        const DeltaReference *base = headers[i].is_delta() ? job.params.base.get() : nullptr;
        references.add_chunk(plan.chunks[i], base, headers[i].shift);
    }

    LossyEncoder encoder = make_encoder(job, model, context, plan);
    std::vector<Sections> sections_by_chunk(headers.size());
    const size_t n_stages = model.geometry.n_stages();
    for (size_t stage = 0; stage < n_stages; ++stage) {
        check_stop(job.stop);
        ReferenceRows reference_rows = references.decode_stage(stage);
        encoder.quantize_stage(stage, model.maps(stage), context.sections_at(stage, n_stages),
                               std::move(reference_rows));
        std::vector<Bytes> stage_sections = encoder.write_sections();
        for (size_t chunk = 0; chunk < stage_sections.size(); ++chunk) {
            sections_by_chunk[chunk].push_back(std::move(stage_sections[chunk]));
        }
    }
    return sections_by_chunk;
}

} // namespace

LossyResult encode(const EncodeJob &job) {
    Chain stored = last_stored_chain(job);
    const CodingModel model = choose_model(job, stored);
    const Bytes basis = model.write_basis();
    Payload common_header;
    common_header.method = model.method();
    common_header.basis = basis;

    const Chain context = choose_context(job, std::move(stored), common_header);
    const RatePlan plan = plan_rate(job, model.geometry);
    const std::vector<Payload> headers = make_headers(job, plan, common_header);
    std::vector<Sections> sections_by_chunk = encode_stages(job, model, context, plan, headers);

    LossyResult result;
    for (size_t i = 0; i < headers.size(); ++i) {
        result.chunks.push_back(assemble_chunk(plan.chunks[i], headers[i], sections_by_chunk[i]));
        sections_by_chunk[i].clear(); // so that only one chunk is ever held twice
    }
    result.try_lossless = should_try_lossless(job, plan, payload_bytes(result.chunks));
    return result;
}

} // namespace kvseq::codec::lossy
