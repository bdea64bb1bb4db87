#include "codec/common/chunk.h"

namespace kvseq::codec {

Chain::Chain(std::vector<Piece> all) : pieces(std::move(all)) {
    for (size_t i = 0; i < pieces.size(); ++i) {
        const Piece &piece = pieces[i];
        require_sound(piece.used > 0 && piece.used <= piece.count &&
                          piece.begin % kChunkTokens + uint64_t{piece.count} <= kChunkTokens &&
                          (i == 0 || piece.begin == pieces[i - 1].begin + pieces[i - 1].used),
                      "chunks do not follow one another");
        payloads.push_back(Payload::read(piece.payload));
    }
}

std::vector<Chain> Chain::runs() const {
    std::vector<Chain> found;
    for (size_t i = 0; i < pieces.size(); ++i) {
        if (i == 0 || pieces[i].begin % kSegmentTokens == 0 || !payloads[i].continues(payloads[i - 1])) {
            found.emplace_back(std::vector<Piece>());
        }
        found.back().pieces.push_back(pieces[i]);
        found.back().payloads.push_back(payloads[i]);
    }
    return found;
}

std::vector<Span> Chain::spans() const {
    std::vector<Span> all(pieces.size());
    for (size_t i = 0; i < pieces.size(); ++i) {
        all[i] = {pieces[i].begin, pieces[i].count, pieces[i].used, payloads[i].step, payloads[i].fineness};
    }
    return all;
}

std::vector<View> Chain::sections_at(size_t stage, size_t n_stages) const {
    std::vector<View> sections;
    for (const Payload &payload : payloads) {
        require_sound(payload.sections.size() == n_stages, "a chunk is of another shape");
        sections.push_back(payload.sections[stage]);
    }
    return sections;
}

} // namespace kvseq::codec
