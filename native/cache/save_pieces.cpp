#include "cache/save_pieces.h"

#include "cache/moved_span.h"
#include "cache/save_chunks.h"
#include "model/ggml_types.h"

namespace kvseq {
namespace {

class PieceWriter {
  public:
    PieceWriter(const PrefixCache &cache, const Save &save, const std::atomic<bool> &stop)
        : cache_(cache), save_(save), stop_(stop), kv_(parse_attention(save, cache.format()).value()) {}

    // Writes a range of the sequence as what follows `stored` in the trie.
    void write(const Tokens &stored, Range range) const {
        Save piece;
        piece.tokens = stored;
        const Tokens up_to_end = prefix_of(save_.tokens, range.last);
        piece.tokens.insert(piece.tokens.end(), up_to_end.begin() + static_cast<ptrdiff_t>(range.first),
                            up_to_end.end());
        piece.n_prompt = piece.tokens.size();
        piece.can_calibrate = false;

        const state::Layout &layout = *cache_.format().attention;
        state::Built moved = state::build(layout.for_range(/*id=*/0, piece.tokens, stored.size(), piece.tokens.size()));
        add_converter(moved.kv);
        Pool pool(cache_.resources().n_threads);
        if (move_kv(cache_, kv_, range.first, moved.kv, stored.size(), range.size(), pool)) {
            piece.attention = std::move(moved.bytes);
            write_save(cache_, piece, stop_);
        }
    }

  private:
    const PrefixCache &cache_;
    const Save &save_;
    const std::atomic<bool> &stop_;
    const state::Kv kv_;
};

} // namespace

void write_pieces(const SpanSources &sources, const Save &save, size_t first_new, const std::atomic<bool> &stop) {
    const PieceWriter writer(*sources.approximate, save, stop);
    // With no margins, so that what was evaluated as a margin is not taken for new.
    const std::vector<Span> spans = find_spans(sources, save.tokens, {0, save.tokens.size()}, /*n_margin=*/0);
    for (size_t i = 0; i <= spans.size(); ++i) {
        const Span *before = i > 0 ? &spans[i - 1] : nullptr;
        const bool is_last = i == spans.size();
        const Range run{std::max(before ? before->range.last : 0, first_new),
                        is_last ? save.tokens.size() : spans[i].range.first};
        if (run.last <= run.first) {
            continue;
        }
        const bool continues_piece = before && before->cache == sources.approximate && before->range.last == run.first;
        const bool can_be_span = run.size() >= kMinSpanTokens;
        if (continues_piece && (can_be_span || is_last)) {
            writer.write(before->tokens, run);
        } else if (can_be_span) {
            writer.write({}, {run.first - std::min(run.first, kMarginTokens), run.last});
        }
    }
}

} // namespace kvseq
