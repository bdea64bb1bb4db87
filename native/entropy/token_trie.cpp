#include "entropy/token_trie.h"

#include "entropy/rans/wide.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <unordered_set>

namespace kvseq::entropy {
namespace {

// Token ids are below 2^22, which is far beyond any vocabulary.
constexpr int kTokenBits = 22;
constexpr int32_t kTokenLimit = 1 << kTokenBits;
// The Exp-Golomb order of a new token. Low ids get short codes, since vocabularies put their common tokens first.
constexpr int kOverflowOrder = 11;
// The lengths of the contexts that a token is offered to.
constexpr std::array<size_t, 8> kContextLengths{0, 1, 2, 3, 4, 6, 8, 16};

// Every step of the coding is a choice among weighted options.
using Weights = std::vector<uint32_t>;

uint32_t total_of(const Weights &weights) { return std::accumulate(weights.begin(), weights.end(), uint32_t{0}); }

rans::SlotRange share_of(const Weights &weights, size_t index) {
    rans::SlotRange share;
    share.start = std::accumulate(weights.data(), weights.data() + index, uint32_t{0});
    share.count = weights[index];
    share.total = total_of(weights);
    return share;
}

// How often contexts of one kind have had the next token, and how often it escaped them.
class EscapeCounts {
  public:
    // The options' indices in weights().
    static constexpr size_t kHit = 0;
    static constexpr size_t kEscape = 1;

    // Each count has a half added, as in the Krichevsky-Trofimov estimator.
    Weights weights() const { return {2 * counts_[kHit] + 1, 2 * counts_[kEscape] + 1}; }

    void record(size_t outcome) {
        ++counts_[outcome];
        if (counts_[kHit] + counts_[kEscape] > kMaxTotal) {
            counts_[kHit] /= 2;
            counts_[kEscape] /= 2;
        }
    }

  private:
    // Halving the counts at this total lets the estimate follow the text.
    static constexpr uint32_t kMaxTotal = 255;

    std::array<uint32_t, 2> counts_{};
};

// The model that the encoder and the decoder both keep. For each token in turn, call code() and then learn().
class TokenTrie {
  public:
    // Codes the token at `position`, given those before it in `tokens`. Returns it, or nothing if it is new.
    //
    // Each choice goes through `choose(weights, index)`, which returns the index of the option that was coded. The
    // encoder passes `actual`, so its `index` is the right option. The decoder passes none, and ignores `index`.
    template <class Choose>
    std::optional<int32_t> code(const Tokens &tokens, size_t position, std::optional<int32_t> actual,
                                const Choose &choose) {
        find_contexts(tokens, position);
        std::unordered_set<int32_t> excluded;
        for (n_escaped_ = 0; n_escaped_ < contexts_.size(); ++n_escaped_) {
            const Context &context = contexts_[n_escaped_];
            const Candidates candidates = candidates_of(context, excluded);
            if (candidates.tokens.empty()) {
                continue;
            }
            const auto found = std::find(candidates.tokens.begin(), candidates.tokens.end(), actual);
            const size_t actual_outcome = found == candidates.tokens.end() ? EscapeCounts::kEscape : EscapeCounts::kHit;

            EscapeCounts &escapes = escape_counts_for(context, candidates, excluded);
            const size_t outcome = choose(escapes.weights(), actual_outcome);
            escapes.record(outcome);
            if (outcome == EscapeCounts::kHit) {
                return candidates.tokens[choose(candidates.weights, found - candidates.tokens.begin())];
            }
            excluded.insert(candidates.tokens.begin(), candidates.tokens.end());
        }
        return std::nullopt;
    }

    // Counts the token just coded, in the context that had it and in all longer ones.
    void learn(int32_t token) {
        const bool was_found = n_escaped_ < contexts_.size();
        last_hit_was_long_ = was_found && kContextLengths[contexts_[n_escaped_].length_index] >= kMinLongContext;
        const size_t n_tried = was_found ? n_escaped_ + 1 : contexts_.size();
        for (size_t i = 0; i < n_tried; ++i) {
            count_successor(contexts_[i].node, token);
        }
    }

  private:
    static constexpr size_t kMinLongContext = 2;
    static constexpr int kSizeBuckets = 4;

    struct Context {
        size_t length_index; // into kContextLengths
        size_t node;
    };

    struct Successor {
        int32_t token;
        uint32_t count;
    };

    struct Candidates {
        Tokens tokens;
        Weights weights;
    };

    // Gives the node that `token` leads to from `node`, and adds it if it is new. The root is node 0.
    size_t child_of(size_t node, int32_t token) {
        const uint64_t edge = (uint64_t{node} << kTokenBits) | static_cast<uint32_t>(token);
        return children_.try_emplace(edge, children_.size() + 1).first->second;
    }

    // Walks down from the root, by the latest token first.
    void find_contexts(const Tokens &tokens, size_t position) {
        contexts_.clear();
        size_t node = 0;
        size_t depth = 0;
        for (size_t i = 0; i < kContextLengths.size() && kContextLengths[i] <= position; ++i) {
            for (; depth < kContextLengths[i]; ++depth) {
                node = child_of(node, tokens[position - 1 - depth]);
            }
            contexts_.push_back({i, node});
        }
        std::reverse(contexts_.begin(), contexts_.end());
    }

    // Lists the tokens that have followed a context, less those that a longer context has already offered.
    Candidates candidates_of(const Context &context, const std::unordered_set<int32_t> &excluded) {
        Candidates candidates;
        for (const Successor &successor : successors_[context.node]) {
            if (excluded.count(successor.token) == 0) {
                candidates.tokens.push_back(successor.token);
                candidates.weights.push_back(2 * successor.count - 1); // Each count has a half taken off.
            }
        }
        return candidates;
    }

    // Sorts a positive number into 1, 2 to 3, 4 to 7, or more.
    static size_t size_bucket(size_t number) { return std::min(bit_width(number), kSizeBuckets) - 1; }

    // One context is seen too seldom to learn its own chance of an escape, so contexts that look alike share one.
    EscapeCounts &escape_counts_for(const Context &context, const Candidates &candidates,
                                    const std::unordered_set<int32_t> &excluded) {
        const size_t n_candidates = candidates.tokens.size();
        const size_t by_count = size_bucket(n_candidates);
        const size_t by_mean_weight = size_bucket(total_of(candidates.weights) / n_candidates);
        const size_t by_exclusion = excluded.empty() ? 1 : 0;
        const size_t by_last_hit = last_hit_was_long_ ? 1 : 0;
        return escape_counts_[context.length_index][by_count][by_mean_weight][by_exclusion][by_last_hit];
    }

    void count_successor(size_t node, int32_t token) {
        std::vector<Successor> &successors = successors_[node];
        for (Successor &successor : successors) {
            if (successor.token == token) {
                ++successor.count;
                return;
            }
        }
        successors.push_back({token, 1});
    }

    std::unordered_map<uint64_t, size_t> children_;
    std::unordered_map<size_t, std::vector<Successor>> successors_; // by node, in order of first sight
    EscapeCounts escape_counts_[kContextLengths.size()][kSizeBuckets][kSizeBuckets][2][2];
    bool last_hit_was_long_ = false;

    // What code() leaves for learn(): the token's contexts, longest first, and how many of them did not have it.
    std::vector<Context> contexts_;
    size_t n_escaped_ = 0;
};

} // namespace

Bytes encode_tokens(const Tokens &tokens) {
    std::vector<rans::SlotRange> symbols;
    const auto write_choice = [&](const Weights &weights, size_t index) {
        symbols.push_back(share_of(weights, index));
        return index;
    };

    TokenTrie trie;
    BitWriter overflow;
    for (size_t position = 0; position < tokens.size(); ++position) {
        const int32_t token = tokens[position];
        require_valid(token >= 0 && token < kTokenLimit, "a token is out of range");
        const bool is_known = trie.code(tokens, position, token, write_choice).has_value();
        if (!is_known) {
            overflow.golomb(token, kOverflowOrder);
        }
        trie.learn(token);
    }

    Writer out;
    out.varint(tokens.size());
    out.block(overflow.finish());
    out.raw(rans::encode_wide(symbols));
    return std::move(out.bytes);
}

Tokens decode_tokens(View coded, size_t max_tokens) {
    Reader in(coded);
    const size_t count = in.varint(max_tokens);
    BitReader overflow(in.block());
    rans::WideDecoder stream(in.rest());
    const auto read_choice = [&](const Weights &weights, size_t /*index*/) {
        uint32_t slot = stream.peek(total_of(weights));
        size_t index = 0;
        while (slot >= weights[index]) {
            slot -= weights[index];
            ++index;
        }
        stream.take(share_of(weights, index));
        return index;
    };

    TokenTrie trie;
    Tokens tokens;
    while (tokens.size() < count) {
        const std::optional<int32_t> known = trie.code(tokens, tokens.size(), std::nullopt, read_choice);
        const int32_t token = known ? *known : static_cast<int32_t>(overflow.golomb(kOverflowOrder));
        require_valid(token < kTokenLimit, "a token is out of range");
        tokens.push_back(token);
        trie.learn(token);
    }
    overflow.finish();
    stream.finish();
    return tokens;
}

} // namespace kvseq::entropy
