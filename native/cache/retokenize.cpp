#include "cache/retokenize.h"

#include "store/branches.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

// Another stored prompt may go on with the tokenizer's own choice for a few tokens, and so hide the place where the
// wanted one forks. This is how far back that place is looked for.
constexpr size_t kMaxTokensPastFork = 32;

// Two sequences, and a position in each.
struct Cursors {
    size_t in_prompt = 0;
    size_t in_known = 0;
};

// Takes tokens from whichever sequence has given less text, until both have given the same. Returns nothing if the
// texts differ, or if either sequence ends or has a control token first.
std::optional<Cursors> skip_same_text(const Tokens &prompt, const Tokens &known, Cursors at, const TokenTexts &texts) {
    std::string_view of_prompt;
    std::string_view of_known;
    do {
        if (of_prompt.empty() && at.in_prompt < prompt.size()) {
            of_prompt = texts.of(prompt[at.in_prompt++]);
        }
        if (of_known.empty() && at.in_known < known.size()) {
            of_known = texts.of(known[at.in_known++]);
        }
        const size_t n_bytes = std::min(of_prompt.size(), of_known.size());
        if (n_bytes == 0 || of_prompt.substr(0, n_bytes) != of_known.substr(0, n_bytes)) {
            return std::nullopt;
        }
        of_prompt.remove_prefix(n_bytes);
        of_known.remove_prefix(n_bytes);
    } while (!of_prompt.empty() || !of_known.empty());
    return at;
}

// The tokens of the stored prompts that fork near the end of `match`, which is the stored path of `tokens`.
std::vector<Tokens> forks_near_end(const PrefixCache &cache, const Digest &root, const Tokens &tokens,
                                   const store::Match &match) {
    std::vector<Tokens> found;
    const size_t max_length = 2 * tokens.size();
    for (const store::Match &other : store::neighbours(cache.store(), root, match, cache.chunk_level(), max_length)) {
        // The chunks that both paths use alike need not be read.
        const auto is_same = [](const store::Link &a, const store::Link &b) { return a.id == b.id && a.end == b.end; };
        const auto [own, others] =
            std::mismatch(match.path.begin(), match.path.end(), other.path.begin(), other.path.end(), is_same);
        if (others == other.path.end()) {
            continue;
        }
        const bool forks_within_chunk = own != match.path.end() && own->id == others->id;
        const size_t fork = forks_within_chunk ? std::min(own->end, others->end) : others->begin;
        if (fork + kMaxTokensPastFork >= match.length()) {
            found.push_back(
                store::tokens_of(cache.store(), {others, other.path.end()}, prefix_of(tokens, others->begin)));
        }
    }
    return found;
}

} // namespace

TokenTexts::TokenTexts(const Tokenizer &tokenizer) {
    const std::set<int32_t> message_ends = tokenizer.message_end_tokens();
    for (int32_t token = 0; static_cast<size_t>(token) < tokenizer.size(); ++token) {
        if (message_ends.count(token) == 0) {
            all_ += tokenizer.visible_piece(token);
        }
        ends_.push_back(static_cast<uint32_t>(all_.size()));
    }
}

std::string_view TokenTexts::of(int32_t token) const {
    if (token < 0 || static_cast<size_t>(token) >= ends_.size()) {
        return {};
    }
    const size_t begin = token == 0 ? 0 : ends_[token - 1];
    return std::string_view(all_).substr(begin, ends_[token] - begin);
}

Tokenization retokenize_as(const Tokens &prompt, const Tokens &known, const TokenTexts &texts) {
    Cursors at;
    while (at.in_prompt < prompt.size() && at.in_known < known.size()) {
        if (prompt[at.in_prompt] == known[at.in_known]) {
            at = {at.in_prompt + 1, at.in_known + 1};
        } else if (const std::optional<Cursors> next = skip_same_text(prompt, known, at, texts)) {
            at = *next;
        } else {
            break;
        }
    }
    Tokenization result{prefix_of(known, at.in_known), at.in_known};
    result.tokens.insert(result.tokens.end(), prompt.begin() + static_cast<ptrdiff_t>(at.in_prompt), prompt.end());
    return result;
}

Tokenization retokenize_as_stored(const PrefixCache &cache, const Tokens &prompt, Tokenization best,
                                  const TokenTexts &texts, const Deadline &deadline) {
    const std::optional<Digest> root = cache.root().find(cache.store());
    if (!root) {
        return best;
    }
    // The prompt's own tokens are preferred to any others that do no better.
    store::Match match = cache.match(*root, prompt, cache.chunk_level());
    if (prompt.size() - match.length() <= best.n_unknown()) {
        best = {prompt, match.length()};
    }
    bool has_gained = true;
    while (has_gained && !deadline.has_passed()) {
        if (best.tokens != prompt) {
            match = cache.match(*root, best.tokens, cache.chunk_level());
            best.n_known = std::max<size_t>(best.n_known, match.length());
        }
        has_gained = false;
        for (const Tokens &known : forks_near_end(cache, *root, best.tokens, match)) {
            Tokenization other = retokenize_as(prompt, known, texts);
            if (other.n_unknown() < best.n_unknown()) {
                best = std::move(other);
                has_gained = true;
            }
        }
    }
    return best;
}

} // namespace kvseq
