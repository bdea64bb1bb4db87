#include "entropy/token_trie.h"

#include "entropy/rans/wide.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

namespace kvseq::entropy {
namespace {

using rans::Share;

constexpr std::array<size_t, 8> kOrders{16, 8, 6, 4, 3, 2, 1, 0};
constexpr uint32_t kMostTally = 255; // of escapes and hits together, before both are halved
constexpr int kOverflowOrder = 11;
constexpr int32_t kMostToken = 1 << 22;

class Trie {
  public:
    // Makes one token's choices, each through choose(weights, index): it gets the right index if `wanted` is
    // known, and returns the one that was coded. Gives -1 if the token is new.
    template <class Choose> int32_t code(const Tokens &past, size_t length, int32_t wanted, const Choose &choose) {
        find_contexts(past, length);
        std::unordered_set<int32_t> ruled_out;
        for (depth_ = 0; depth_ < contexts_.size(); ++depth_) {
            std::vector<uint32_t> weights;
            Tokens offered;
            uint32_t total = 0;
            for (const auto &[token, count] : nodes_[contexts_[depth_].node]) {
                if (!ruled_out.count(token)) {
                    offered.push_back(token);
                    total += weights.emplace_back(2 * count - 1);
                }
            }
            if (offered.empty()) {
                continue;
            }
            // How often a context like this one has escaped is learned too.
            const auto n_offered = static_cast<uint32_t>(offered.size());
            Tally &tally = tallies_[contexts_[depth_].order][std::min(bit_width(n_offered), 4) - 1]
                                   [std::min(bit_width(total / n_offered), 4) - 1][ruled_out.empty()][was_deep_];
            const size_t place = std::find(offered.begin(), offered.end(), wanted) - offered.begin();
            const size_t escaped = choose({2 * tally[0] + 1, 2 * tally[1] + 1}, place == offered.size());
            if (++tally[escaped] + tally[1 - escaped] > kMostTally) {
                tally = {tally[0] / 2, tally[1] / 2};
            }
            if (!escaped) {
                return offered[choose(weights, place)];
            }
            ruled_out.insert(offered.begin(), offered.end());
        }
        return -1;
    }

    // Counts the token just coded, in the context that knew it and in all longer ones.
    void learn(int32_t token) {
        was_deep_ = depth_ < contexts_.size() && kOrders[contexts_[depth_].order] >= 2;
        for (size_t i = 0; i <= depth_ && i < contexts_.size(); ++i) {
            Counts &counts = nodes_[contexts_[i].node];
            const auto known = std::find_if(counts.begin(), counts.end(), [&](auto c) { return c.first == token; });
            known == counts.end() ? void(counts.emplace_back(token, 1)) : void(++known->second);
        }
    }

  private:
    using Counts = std::vector<std::pair<int32_t, uint32_t>>; // in order of first sight
    using Tally = std::array<uint32_t, 2>;                    // hits, escapes
    struct Context {
        size_t order, node;
    };

    // Walks down from the root, by the latest token first.
    void find_contexts(const Tokens &past, size_t length) {
        contexts_.clear();
        for (size_t order = kOrders.size(), node = 0, depth = 0; order > 0 && kOrders[order - 1] <= length;) {
            --order;
            for (; depth < kOrders[order]; ++depth) {
                const uint64_t edge = uint64_t{node} << 24 | static_cast<uint32_t>(past[length - 1 - depth]);
                node = edges_.try_emplace(edge, edges_.size() + 1).first->second;
            }
            contexts_.insert(contexts_.begin(), {order, node});
        }
    }

    std::unordered_map<uint64_t, size_t> edges_;
    std::unordered_map<size_t, Counts> nodes_;
    Tally tallies_[kOrders.size()][4][4][2][2]{};
    std::vector<Context> contexts_; // the longest first
    size_t depth_ = 0;              // of the context that knew the last token
    bool was_deep_ = false;
};

Share share_of(const std::vector<uint32_t> &weights, size_t index) {
    Share share;
    for (size_t i = 0; i < weights.size(); ++i) {
        share.start += i < index ? weights[i] : 0;
        share.total += weights[i];
    }
    share.count = weights[index];
    return share;
}

} // namespace

Bytes encode_tokens(const Tokens &tokens) {
    Trie trie;
    std::vector<Share> symbols;
    BitWriter overflow;
    for (size_t i = 0; i < tokens.size(); ++i) {
        require_sound(tokens[i] >= 0 && tokens[i] < kMostToken, "a token is out of range");
        const auto choose = [&](const std::vector<uint32_t> &weights, size_t index) {
            symbols.push_back(share_of(weights, index));
            return index;
        };
        if (trie.code(tokens, i, tokens[i], choose) < 0) {
            overflow.golomb(tokens[i], kOverflowOrder); // vocabularies put their common tokens first
        }
        trie.learn(tokens[i]);
    }
    Writer out;
    out.varint(tokens.size());
    out.block(overflow.finish());
    out.raw(rans::encode_wide(symbols));
    return std::move(out.bytes);
}

Tokens decode_tokens(View coded, size_t most) {
    Reader in(coded);
    const size_t count = in.varint(most);
    BitReader overflow(in.block());
    rans::WideDecoder stream(in.rest());
    const auto choose = [&](const std::vector<uint32_t> &weights, size_t) {
        size_t index = 0;
        for (uint32_t slot = stream.peek(share_of(weights, 0).total); slot >= weights[index]; ++index) {
            slot -= weights[index];
        }
        stream.take(share_of(weights, index));
        return index;
    };
    Trie trie;
    Tokens tokens;
    while (tokens.size() < count) {
        const int32_t known = trie.code(tokens, tokens.size(), -1, choose);
        tokens.push_back(known < 0 ? static_cast<int32_t>(overflow.golomb(kOverflowOrder)) : known);
        require_sound(tokens.back() < kMostToken, "a token is out of range");
        trie.learn(tokens.back());
    }
    overflow.finish();
    stream.finish();
    return tokens;
}

} // namespace kvseq::entropy
