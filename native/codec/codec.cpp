#include "codec/codec.h"

#include "base/cpu.h"
#include "codec/lossless/exact_rows.h"
#include "codec/lossy_v1/encoder.h"
#include "codec/lossy_v1/reference_rows.h"
#include "codec/lossy_v1/sinks.h"

#include <algorithm>
#include <unordered_map>

namespace kvseq::codec {
namespace {

// Without a profile, a head's step as a fraction of its typical value. Nothing has checked the model, so
// these are two thirds of the steps of q5_0 and q4_0 themselves, and the sinks are exact besides.
constexpr float kHighStep = 0.09F, kCompactStep = 0.18F;
constexpr uint32_t kLeastToInherit = 32; // tokens; a pairing detected from fewer is a guess
constexpr uint32_t kShortestRun = 64;

using Sections = std::vector<Bytes>;

// Any prefix may be restored alone. In a short one each token draws more attention and fewer errors average
// out, so the first chunks of a profile's sequence get finer steps. So do those past the length that a
// calibration measures: recall from afar suffers sooner than the calibration shows, and `high` has least to spare.
float step_at(uint32_t position, const EncodeParams &encode_params) {
    if (!encode_params.profile) {
        return encode_params.level == Level::high ? kHighStep : kCompactStep;
    }
    constexpr uint32_t kMeasured = 2048;
    if (position >= kMeasured) {
        return encode_params.step * (encode_params.level == Level::compact ? 0.87F : 0.7F);
    }
    const float first = encode_params.level == Level::compact ? 0.8F : 0.66F;
    return encode_params.step * (position < kChunkTokens ? first : position < 2 * kChunkTokens ? 0.92F : 1);
}

// The chance that two of a span's positions hold the same token, which only counts in text like a long run of one.
float sameness_of(const Tokens &tokens, const ChunkRange &span) {
    const size_t count = span.count;
    if (tokens.size() < span.begin + count || count < 2) {
        return 0;
    }
    std::unordered_map<int32_t, size_t> seen;
    size_t n_pairs = 0;
    for (size_t at = span.begin; at < span.begin + count; ++at) {
        n_pairs += seen[tokens[at]]++;
    }
    return 2 * static_cast<float>(n_pairs) / static_cast<float>(count * (count - 1));
}

// After a long run of one token, q5_0's and q4_0's KL can be at the noise floor, which no step gets under.
bool needs_exactness(const Tokens &tokens, const ChunkRange &span, const EncodeParams &encode_params) {
    return encode_params.profile && span.count >= kShortestRun && sameness_of(tokens, span) > 0.9F;
}

// What follows a prefix attends most to its last tokens: the last 8 of 2,048 carry a quarter of the KL. So steps
// shrink towards each likely end, over a share of the tokens since the last one that keeps the cost near 1%.
Bytes fineness_of(const ChunkRange &span, const EncodeParams &encode_params) {
    constexpr uint32_t kLongestReach = 128;
    Bytes runs;
    for (uint32_t row = 0; encode_params.profile && row < span.count; ++row) {
        const auto next = std::upper_bound(encode_params.ends.begin(), encode_params.ends.end(), span.begin + row);
        uint8_t sixteenths = 16;
        if (next != encode_params.ends.begin() && next != encode_params.ends.end()) {
            const uint32_t reach = std::min((*next - next[-1]) / (next[-1] ? 16 : 4), kLongestReach);
            const uint32_t distance = *next - 1 - span.begin - row;
            sixteenths = 16 * distance < reach ? 6 : 4 * distance < reach ? 9 : distance < reach ? 13 : 16;
        }
        if (runs.empty() || runs.back() != sixteenths) {
            runs.insert(runs.end(), {0, sixteenths});
        }
        runs.end()[-2] = static_cast<uint8_t>(row);
    }
    runs.resize(runs.size() - (!runs.empty() && runs.back() == 16 ? 2 : 0));
    return runs;
}

std::vector<Sections> encode_lossless(const state::Kv &kv, const std::vector<ChunkRange> &spans, Pool &pool,
                                      const std::atomic<bool> *stop) {
    const size_t n_tensors = count_exact_sections(kv.shape);
    std::vector<Sections> sections(spans.size(), Sections(n_tensors));
    pool.each(spans.size() * n_tensors, [&](size_t task) {
        check_stop(stop);
        const ChunkRange &span = spans[task / n_tensors];
        const size_t i = task % n_tensors;
        sections[task / n_tensors][i] = ExactRows::from(kv, i, span.begin, span.count).encode(span.count);
    });
    return sections;
}

void decode_lossless(const Chain &run, const state::Kv &kv, Pool &pool, const std::atomic<bool> *stop) {
    const size_t n_tensors = count_exact_sections(kv.shape), count = run.chunks.size();
    pool.each(count * n_tensors, [&](size_t task) {
        check_stop(stop);
        const ChunkView &piece = run.chunks[task % count];
        if (piece.begin >= kv.begin) {
            decode_exact_section(piece, run.payloads[task % count].sections, task / count, kv);
        }
    });
}

Geometry geometry_in(View basis) {
    Reader in(basis);
    return Geometry::read(in);
}

void add_twins(Twins &twins, const Chain &run, const Tokens &tokens) {
    const std::vector<ChunkRange> spans = run.spans();
    for (size_t i = 0; i < spans.size(); ++i) {
        const DeltaReference *base = run.chunks[i].base.get();
        require_sound((base ? base->tokens.size() : 0) == run.payloads[i].base_end, "a delta lacks its base");
        twins.add(spans[i], tokens, base, run.payloads[i].shift);
    }
}

void apply_hint(Run &run, const SideInformation *side_information, const Profile *profile, size_t begin, size_t end) {
    const bool needs_draft = profile && !profile->draft.layers.empty();
    require_sound(needs_draft == (side_information && side_information->kind == SideInformation::Kind::draft),
                  "a profile and its predictor disagree");
    if (side_information) {
        require_sound(profile && (needs_draft ? profile->draft : profile->geometry).fits(side_information->kv) &&
                          side_information->kv.begin <= begin && side_information->kv.end() >= end,
                      "a predictor's state is of another shape");
        run.use_side_information(*side_information, profile->draft);
    }
}

void decode_lossy(const Chain &chain, const Tokens &tokens, const state::Kv &kv, const ProfileSource &profiles,
                  const SideInformation *side_information, Pool &pool, const std::atomic<bool> *stop) {
    const Payload &first = chain.payloads[0];
    const Digest id = profile_of(chain.chunks[0].payload);
    const std::shared_ptr<const Profile> profile = first.method == Method::calibrated ? profiles(id) : nullptr;
    const Geometry geometry = profile ? profile->geometry : geometry_in(first.basis);
    require_sound(geometry.fits(kv), "a chunk is of another shape");

    const auto is_history = [&](const ChunkView &piece) { return piece.begin < kv.begin; };
    Run run(geometry, profile ? profile->summary_width() : 0, kv, tokens, chain.spans(),
            std::count_if(chain.chunks.begin(), chain.chunks.end(), is_history), pool);
    apply_hint(run, side_information, profile.get(), std::max(kv.begin, chain.chunks[0].begin),
               chain.chunks.back().begin + chain.chunks.back().used);
    Twins twins(geometry, kv, first, pool);
    add_twins(twins, chain, tokens);
    for (size_t stage = 0; stage < geometry.n_stages(); ++stage) {
        check_stop(stop);
        const StageModel *model = profile ? &profile->stages[stage] : nullptr;
        run.use_twins(twins.decode(stage, model));
        run.decode(stage, model, chain.sections_at(stage, geometry.n_stages()));
    }
}

// Fills in the payloads, but for their sections, and `basis` for them to point to.
std::vector<Sections> encode_lossy(const state::Kv &kv, const Tokens &tokens, const std::vector<ChunkView> &earlier,
                                   const std::vector<ChunkRange> &fresh, const EncodeParams &encode_params,
                                   std::vector<Payload> &payloads, Writer &basis, Pool &pool,
                                   const std::atomic<bool> *stop) {
    const std::vector<Chain> runs = Chain(earlier).runs();
    const Profile *profile = encode_params.profile.get();
    const uint32_t begin = fresh.front().begin, end = fresh.back().begin + fresh.back().count;
    Geometry geometry = profile ? profile->geometry : encode_params.geometry;
    if (profile) {
        basis.put(profile->id);
    } else {
        if (!runs.empty() && runs.back().payloads[0].method == Method::uncalibrated && begin >= kLeastToInherit) {
            geometry = geometry_in(runs.back().payloads[0].basis);
            require_sound(geometry.fits(kv), "a chunk is of another shape");
        } else {
            detect_pairing(geometry, kv, begin, end, pool);
        }
        geometry.write(basis);
    }
    const Payload common{profile ? Method::calibrated : Method::uncalibrated, basis.bytes};
    const bool continues = !runs.empty() && begin % kSegmentTokens != 0 && common.continues(runs.back().payloads[0]);
    const Chain history = continues ? runs.back() : Chain({});

    Twins twins(geometry, kv, common, pool);
    add_twins(twins, history, tokens);
    Alignment alignment = encode_params.base ? align(tokens, begin, end, encode_params.base->tokens) : Alignment();
    alignment.shifts.resize(fresh.size());
    for (size_t i = 0; i < fresh.size(); ++i) {
        const std::optional<int32_t> &shift = alignment.shifts[i];
        payloads[i] = common;
        payloads[i].step = profile ? fresh[i].step : 0;
        payloads[i].step_scales = fresh[i].step_scales;
        if (shift) {
            payloads[i].base_begin = encode_params.base->chunks.at(0).begin;
            payloads[i].base_end = encode_params.base->tokens.size();
            payloads[i].shift = *shift;
        }
        twins.add(fresh[i], tokens, shift ? encode_params.base.get() : nullptr, payloads[i].shift);
    }

    std::vector<ChunkRange> spans = history.spans();
    spans.insert(spans.end(), fresh.begin(), fresh.end());
    RunEncoder run(geometry, profile ? profile->summary_width() : 0, kv, tokens, spans, history.chunks.size(),
                   profile ? profile->n_sinks : kSinkTokens, pool);
    Bytes kept = find_sinks(geometry, kv, begin, end, pool);
    for (const ChunkRange &span : fresh) {
        if (needs_exactness(tokens, span, encode_params)) {
            std::fill_n(&kept.at(span.begin - begin), span.count, 1);
        }
    }
    run.keep_exactly(kept);
    apply_hint(run, encode_params.side_information, profile, begin, end);
    std::vector<Sections> sections(fresh.size());
    for (size_t stage = 0; stage < geometry.n_stages(); ++stage) {
        check_stop(stop);
        const StageModel *model = profile ? &profile->stages[stage] : nullptr;
        run.use_twins(twins.decode(stage, model));
        run.quantize(stage, model, history.sections_at(stage, geometry.n_stages()));
        Sections coded = run.write_sections();
        for (size_t i = 0; i < coded.size(); ++i) {
            sections[i].push_back(std::move(coded[i]));
        }
    }
    return sections;
}

std::vector<EncodedChunk> assemble(const std::vector<ChunkRange> &spans, std::vector<Payload> payloads,
                                   std::vector<Sections> sections) {
    std::vector<EncodedChunk> chunks;
    for (size_t i = 0; i < spans.size(); ++i) {
        const Sections owned = std::move(sections[i]);
        payloads[i].sections.assign(owned.begin(), owned.end());
        chunks.push_back({spans[i].begin, spans[i].count, payloads[i].write()});
    }
    return chunks;
}

uint64_t size_of(const std::vector<EncodedChunk> &chunks) {
    uint64_t sum = 0;
    for (const EncodedChunk &coded : chunks) {
        sum += coded.payload.size();
    }
    return sum;
}

} // namespace

bool EncodeParams::is_lossy(const state::Kv &kv) const {
    if (level == Level::lossless || level == Level::replay) {
        return false;
    }
    // The uncalibrated steps are only known to be safe for a cache that adds no error of its own.
    return profile ? step > 0 && profile->geometry.fits(kv) : kv.shape.is_unquantized() && geometry.fits(kv);
}

std::vector<EncodedChunk> encode(const state::Kv &kv, const Tokens &tokens, const std::vector<ChunkView> &earlier,
                                 uint32_t begin, uint32_t end, const EncodeParams &encode_params, Pool &pool,
                                 const std::atomic<bool> *stop) {
    end = std::min<size_t>(end, round_up(begin + 1, kSegmentTokens));
    std::vector<ChunkRange> spans;
    bool has_exact_span = false;
    for (uint32_t at = begin; at < end; at += spans.back().count) {
        const uint32_t count = std::min<size_t>(end, round_up(at + 1, kChunkTokens)) - at;
        spans.push_back({at, count, count, step_at(at, encode_params)});
        // The positions of one token err alike, and attention adds that up.
        spans.back().step *= 1 - sameness_of(tokens, spans.back()) / 2;
        spans.back().step_scales = fineness_of(spans.back(), encode_params);
        has_exact_span |= needs_exactness(tokens, spans.back(), encode_params);
    }
    std::vector<EncodedChunk> lossy;
    if (encode_params.is_lossy(kv)) {
        std::vector<Payload> payloads(spans.size());
        Writer basis;
        std::vector<Sections> sections =
            encode_lossy(kv, tokens, earlier, spans, encode_params, payloads, basis, pool, stop);
        lossy = assemble(spans, std::move(payloads), std::move(sections));
        // A quantized cache is small already, and on odd values the exact form can be the smaller.
        const bool is_sure_to_gain = kv.shape.is_unquantized() && !has_exact_span;
        if (is_sure_to_gain || 2 * size_of(lossy) < (end - begin) * kv.shape.token_bytes()) {
            return lossy;
        }
    }
    std::vector<EncodedChunk> exact =
        assemble(spans, std::vector<Payload>(spans.size()), encode_lossless(kv, spans, pool, stop));
    return lossy.empty() || size_of(exact) <= size_of(lossy) ? exact : lossy;
}

void decode(const std::vector<ChunkView> &pieces, const Tokens &tokens, const state::Kv &out,
            const ProfileSource &profiles, Pool &pool, const SideInformation *side_information,
            const std::atomic<bool> *stop) {
    for (const ChunkView &piece : pieces) {
        const uint64_t end = uint64_t{piece.begin} + piece.used;
        require_sound(end <= out.end() && (piece.begin >= out.begin || end <= out.begin), "more chunks than tokens");
    }
    for (const Chain &run : Chain(pieces).runs()) {
        if (run.chunks.back().begin < out.begin) {
            continue;
        }
        if (run.payloads[0].method == Method::lossless) {
            decode_lossless(run, out, pool, stop);
        } else {
            decode_lossy(run, tokens, out, profiles, side_information, pool, stop);
        }
    }
}

void check(const ChunkView &piece, uint64_t token_bytes, const ProfileSource &profiles) {
    const Payload payload = Chain({piece}).payloads[0];
    if (payload.method == Method::lossless) {
        uint64_t row_bytes = 0;
        for (const View &section : payload.sections) {
            row_bytes += ExactRows::decode(section, piece.count).row_bytes;
        }
        require_sound(row_bytes == token_bytes, "a chunk is of another shape");
        return;
    }
    const bool is_calibrated = payload.method == Method::calibrated;
    const Geometry geometry =
        is_calibrated ? profiles(profile_of(piece.payload))->geometry : geometry_in(payload.basis);
    require_sound(payload.sections.size() == geometry.n_stages(), "a chunk is of another shape");
    for (size_t stage = 0; stage < payload.sections.size(); ++stage) {
        const Slice slice = geometry.slice(stage);
        const Section section = Section::read(payload.sections[stage], piece.count);
        require_sound(section.width == slice.width() &&
                          section.head_steps.size() == (is_calibrated ? 0 : slice.n_parts()),
                      "a chunk is of another shape");
        std::vector<int16_t> integers(piece.count * section.width);
        entropy::decode_residuals(section.residuals, {piece.count, section.width}, integers.data());
    }
}

Bytes shorten(const ChunkView &piece) {
    Payload payload = Chain({piece}).payloads[0];
    Sections sections;
    for (const View &section : payload.sections) {
        if (payload.method == Method::lossless) {
            sections.push_back(ExactRows::decode(section, piece.count).encode(piece.used));
        } else {
            sections.push_back(Section::shorten(section, piece.count, piece.used));
        }
    }
    payload.sections.assign(sections.begin(), sections.end());
    return payload.write();
}

Digest profile_of(View coded) {
    const Payload payload = Payload::read(coded);
    return payload.method == Method::calibrated ? Reader(payload.basis).get<Digest>() : Digest();
}

bool is_lossless(View payload) { return Payload::read(payload).method == Method::lossless; }

} // namespace kvseq::codec
