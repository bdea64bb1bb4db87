#include "codec/codec.h"

#include "codec/lossless.h"
#include "codec/payload.h"
#include "codec/run_encoder.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

// Without a profile, a head's step as a fraction of its typical value. Nothing has checked the model, so
// these are two thirds of the steps of q5_0 and q4_0 themselves, and the sinks are exact besides.
constexpr float kHighStep = 0.09F, kCompactStep = 0.18F;
constexpr uint32_t kLeastToInherit = 32; // tokens; a pairing detected from fewer is a guess
constexpr size_t kOpaqueBlock = size_t{1} << 20;

using Sections = std::vector<Bytes>;

// Any prefix may be restored alone. In a short one each token draws more attention and fewer errors average
// out, so the first chunks of a profile's sequence get finer steps.
float step_at(uint32_t position, const Recipe &recipe) {
    if (!recipe.profile) {
        return recipe.level == Level::high ? kHighStep : kCompactStep;
    }
    return recipe.step * (position < kChunkTokens ? 0.8F : position < 2 * kChunkTokens ? 0.92F : 1);
}

void check_stop(const std::atomic<bool> *stop) {
    if (stop && *stop) {
        fail(KVSEQ_ERR_CANCELLED, "stopped");
    }
}

// A lossless section is its row size, doubled and plus 1 if the rows are f16, and then the rows.
Bytes encode_rows(const uint16_t *rows, size_t count, size_t row_bytes, bool halves, size_t period) {
    Writer out;
    out.varint(2 * row_bytes + halves);
    out.raw(halves ? encode_halves(rows, count, row_bytes / 2) : encode_bytes({rows, count * row_bytes}, period));
    return std::move(out.bytes);
}

struct DecodedRows {
    std::vector<uint16_t> rows;
    size_t row_bytes;
    bool halves;

    DecodedRows(View section, size_t count) {
        Reader in(section);
        const size_t code = in.varint(1 << 20);
        row_bytes = code / 2;
        halves = code % 2;
        require_sound(row_bytes > 0 && !(halves && row_bytes % 2), "an impossible row size");
        rows.resize(count_of(count * row_bytes, 2));
        halves ? decode_halves(in.rest(), count, row_bytes / 2, rows.data())
               : decode_bytes(in.rest(), reinterpret_cast<uint8_t *>(rows.data()), count * row_bytes);
    }
};

std::vector<Sections> encode_lossless(const state::Kv &kv, const std::vector<Span> &spans, Pool &pool,
                                      const std::atomic<bool> *stop) {
    const size_t n_tensors = kv.shape.tensors.size();
    std::vector<Sections> sections(spans.size(), Sections(n_tensors));
    pool.each(spans.size() * n_tensors, [&](size_t task) {
        check_stop(stop);
        const Span &span = spans[task / n_tensors];
        const size_t i = task % n_tensors, row_bytes = kv.shape.tensors[i].row_bytes;
        const int32_t type = kv.shape.tensors[i].type;
        std::vector<uint16_t> rows(count_of(span.count * row_bytes, 2));
        kv.read(kv.all_of(i), span.begin, span.count, rows.data(), row_bytes);
        const bool halves = type == state::kTypeF16 && row_bytes % 2 == 0;
        size_t period = 0; // one element, or one block
        for (const size_t count : {1, 32}) {
            period = period || !kv.converter || halves ? period : kv.converter->bytes_for(type, count);
        }
        sections[task / n_tensors][i] = encode_rows(rows.data(), span.count, row_bytes, halves, period ? period : 2);
    });
    return sections;
}

void decode_lossless(const Piece *pieces, const Payload *payloads, size_t count, const state::Kv &kv, Pool &pool) {
    const size_t n_tensors = kv.shape.tensors.size();
    pool.each(count * n_tensors, [&](size_t task) {
        const Piece &piece = pieces[task % count];
        const size_t i = task / count;
        const std::vector<View> &sections = payloads[task % count].sections;
        require_sound(sections.size() == n_tensors, "a chunk is of another shape");
        const DecodedRows decoded(sections[i], piece.count);
        require_sound(decoded.row_bytes == kv.shape.tensors[i].row_bytes, "a chunk is of another shape");
        kv.write(kv.all_of(i), piece.begin, piece.used, decoded.rows.data(), decoded.row_bytes);
    });
}

std::vector<Payload> read_payloads(const std::vector<Piece> &pieces) {
    std::vector<Payload> payloads;
    for (size_t i = 0; i < pieces.size(); ++i) {
        const Piece &piece = pieces[i];
        require_sound(piece.used > 0 && piece.used <= piece.count &&
                          piece.begin % kChunkTokens + uint64_t{piece.count} <= kChunkTokens &&
                          (i == 0 || piece.begin == pieces[i - 1].begin + pieces[i - 1].used),
                      "chunks do not follow one another");
        payloads.push_back(Payload::read(piece.payload));
    }
    return payloads;
}

std::vector<View> sections_at(const Payload *payloads, size_t count, size_t stage, size_t n_stages) {
    std::vector<View> sections;
    for (size_t i = 0; i < count; ++i) {
        require_sound(payloads[i].sections.size() == n_stages, "a chunk is of another shape");
        sections.push_back(payloads[i].sections[stage]);
    }
    return sections;
}

std::vector<Span> spans_of(const Piece *pieces, const Payload *payloads, size_t count) {
    std::vector<Span> spans;
    spans.reserve(count);
    for (size_t i = 0; i < count; ++i) {
        spans.push_back({pieces[i].begin, pieces[i].count, pieces[i].used, payloads[i].step});
    }
    return spans;
}

Geometry geometry_in(View basis) {
    Reader in(basis);
    return Geometry::read(in);
}

void decode_lossy(const Piece *pieces, const Payload *payloads, size_t count, const Tokens &tokens, const state::Kv &kv,
                  const ProfileSource &profiles, Pool &pool) {
    const Digest id = profile_of(pieces[0].payload);
    const std::shared_ptr<const Profile> profile = payloads[0].method == Method::calibrated ? profiles(id) : nullptr;
    const Geometry geometry = profile ? profile->geometry : geometry_in(payloads[0].basis);
    require_sound(geometry.fits(kv), "a chunk is of another shape");
    Run run(geometry, profile ? profile->summary_width() : 0, kv, tokens, spans_of(pieces, payloads, count), 0, pool);
    for (size_t stage = 0; stage < geometry.n_stages(); ++stage) {
        run.decode(stage, profile ? &profile->stages[stage] : nullptr,
                   sections_at(payloads, count, stage, geometry.n_stages()));
    }
}

// Fills in `payload`'s method, and `basis` for it to point to.
std::vector<Sections> encode_lossy(const state::Kv &kv, const Tokens &tokens, const std::vector<Piece> &earlier,
                                   const std::vector<Span> &fresh, const Recipe &recipe, Payload &payload,
                                   Writer &basis, Pool &pool, const std::atomic<bool> *stop) {
    const std::vector<Payload> stored = read_payloads(earlier);
    const Profile *profile = recipe.profile.get();
    const uint32_t begin = fresh.front().begin;
    Geometry geometry = profile ? profile->geometry : recipe.geometry;
    if (profile) {
        basis.put(profile->id);
    } else {
        if (!stored.empty() && stored.back().method == Method::uncalibrated && begin >= kLeastToInherit) {
            geometry = geometry_in(stored.back().basis);
            require_sound(geometry.fits(kv), "a chunk is of another shape");
        } else {
            detect_pairing(geometry, kv, begin, fresh.back().begin + fresh.back().count, pool);
        }
        geometry.write(basis);
    }
    payload = {profile ? Method::calibrated : Method::uncalibrated, basis.bytes, 0, {}};

    size_t first = earlier.size();
    while (first > 0 && earlier[first - 1].begin / kSegmentTokens == begin / kSegmentTokens &&
           payload.continues(stored[first - 1])) {
        --first;
    }
    const size_t n_history = earlier.size() - first;
    std::vector<Span> spans = spans_of(earlier.data() + first, stored.data() + first, n_history);
    spans.insert(spans.end(), fresh.begin(), fresh.end());
    RunEncoder run(geometry, profile ? profile->summary_width() : 0, kv, tokens, spans, n_history,
                   profile ? profile->n_exact : kSinkTokens, pool);
    std::vector<Sections> sections(fresh.size());
    for (size_t stage = 0; stage < geometry.n_stages(); ++stage) {
        check_stop(stop);
        run.quantize(stage, profile ? &profile->stages[stage] : nullptr,
                     sections_at(stored.data() + first, n_history, stage, geometry.n_stages()));
        Sections coded = run.write_sections();
        for (size_t i = 0; i < coded.size(); ++i) {
            sections[i].push_back(std::move(coded[i]));
        }
    }
    return sections;
}

} // namespace

bool Recipe::is_lossy(const state::Kv &kv) const {
    if (level == Level::lossless) {
        return false;
    }
    // The uncalibrated steps are only known to be safe for a cache that adds no error of its own.
    return profile ? step > 0 && profile->geometry.fits(kv) : kv.shape.is_plain_f16() && geometry.fits(kv);
}

std::vector<Coded> encode(const state::Kv &kv, const Tokens &tokens, const std::vector<Piece> &earlier, uint32_t begin,
                          uint32_t end, const Recipe &recipe, Pool &pool, const std::atomic<bool> *stop) {
    end = std::min<size_t>(end, round_up(begin + 1, kSegmentTokens));
    std::vector<Span> spans;
    for (uint32_t at = begin; at < end; at += spans.back().count) {
        const uint32_t count = std::min<size_t>(end, round_up(at + 1, kChunkTokens)) - at;
        spans.push_back({at, count, count, step_at(at, recipe)});
    }
    Payload payload;
    Writer basis;
    std::vector<Sections> sections = recipe.is_lossy(kv)
                                         ? encode_lossy(kv, tokens, earlier, spans, recipe, payload, basis, pool, stop)
                                         : encode_lossless(kv, spans, pool, stop);
    std::vector<Coded> chunks;
    for (size_t i = 0; i < spans.size(); ++i) {
        const Sections owned = std::move(sections[i]);
        payload.sections.assign(owned.begin(), owned.end());
        payload.step = payload.method == Method::calibrated ? spans[i].step : 0;
        chunks.push_back({spans[i].begin, spans[i].count, payload.write()});
    }
    return chunks;
}

void decode(const std::vector<Piece> &pieces, const Tokens &tokens, const state::Kv &out, const ProfileSource &profiles,
            Pool &pool) {
    const std::vector<Payload> payloads = read_payloads(pieces);
    require_sound(pieces.empty() || pieces.back().begin + pieces.back().used <= out.n_tokens,
                  "more chunks than tokens");
    for (size_t first = 0, last = 0; first < pieces.size(); first = last) {
        for (last = first + 1; last < pieces.size() && pieces[last].begin % kSegmentTokens != 0 &&
                               payloads[last].continues(payloads[first]);) {
            ++last;
        }
        payloads[first].method == Method::lossless
            ? decode_lossless(&pieces[first], &payloads[first], last - first, out, pool)
            : decode_lossy(&pieces[first], &payloads[first], last - first, tokens, out, profiles, pool);
    }
}

Bytes shorten(const Piece &piece) {
    Payload payload = read_payloads({piece})[0];
    Sections sections;
    for (const View &section : payload.sections) {
        if (payload.method == Method::lossless) {
            const DecodedRows decoded(section, piece.count);
            sections.push_back(encode_rows(decoded.rows.data(), piece.used, decoded.row_bytes, decoded.halves, 2));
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

Bytes encode_opaque(View data, Pool &pool) {
    Sections blocks(count_of(data.size, kOpaqueBlock));
    pool.each(blocks.size(), [&](size_t i) {
        blocks[i] =
            encode_bytes({data.data + i * kOpaqueBlock, std::min(kOpaqueBlock, data.size - i * kOpaqueBlock)}, 4);
    });
    Writer out;
    out.varint(data.size);
    for (Bytes &block : blocks) {
        out.block(std::exchange(block, {}));
    }
    return std::move(out.bytes);
}

Buffer<uint8_t> decode_opaque(View coded, Pool &pool) {
    Reader in(coded);
    const size_t size = in.varint(uint64_t{1} << 44);
    std::vector<View> blocks;
    while (blocks.size() < count_of(size, kOpaqueBlock)) {
        blocks.push_back(in.block());
    }
    Buffer<uint8_t> data(size);
    pool.each(blocks.size(), [&](size_t i) {
        decode_bytes(blocks[i], &data[i * kOpaqueBlock], std::min(kOpaqueBlock, size - i * kOpaqueBlock));
    });
    return data;
}

} // namespace kvseq::codec
