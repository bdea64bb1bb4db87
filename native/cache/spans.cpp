#include "cache/spans.h"

#include "base/media.h"
#include "store/branches.h"
#include "store/inventory.h"

#include <queue>
#include <unordered_map>

namespace kvseq {
namespace {

// A search reads the tokens of this many stored positions of each trie, or of a few prompts if that is more.
constexpr size_t kMinSearchedTokens = 128 << 10;
constexpr size_t kSearchedPrompts = 4;

// Matches are found by their n-grams. One of kMinSpanTokens holds a whole n-gram, wherever it starts.
constexpr size_t kGramTokens = kMinSpanTokens / 2;
// This bounds the work on text that repeats itself.
constexpr size_t kMaxPlacesOfGram = 4;

// A run of the prompt's tokens that a stored sequence has too.
struct Match {
    Range range;           // positions of the prompt
    size_t stored_end = 0; // where it ends in that sequence
    Digest chunk;          // which holds the last of them
    bool is_exact = false; // whether that is in the exact trie

    // The better match is the longer, or else the exact one.
    bool operator<(const Match &other) const {
        return std::pair(range.size(), is_exact) < std::pair(other.range.size(), other.is_exact);
    }
};

class PromptIndex {
  public:
    // It borrows the prompt, and finds the matches that reach past its first `n_skipped` tokens.
    PromptIndex(const Tokens &prompt, size_t n_skipped) : prompt_(prompt) {
        for (size_t end = std::max(n_skipped + 1, kGramTokens); end <= prompt.size(); ++end) {
            std::vector<size_t> &places = gram_ends_[hash_of_gram(prompt, end)];
            if (places.size() < kMaxPlacesOfGram) {
                places.push_back(end);
            }
        }
    }

    // The matches that end within stored[first, stored.size()), each taken as far as it goes both ways.
    std::vector<Match> matches_in(const Tokens &stored, size_t first) const {
        std::vector<size_t> ends{stored.size()};
        for (size_t end = std::max(first + 1, kGramTokens); end < stored.size(); end += kGramTokens) {
            ends.push_back(end);
        }
        std::vector<Match> matches;
        for (const size_t stored_end : ends) {
            const auto places =
                stored_end < kGramTokens ? gram_ends_.end() : gram_ends_.find(hash_of_gram(stored, stored_end));
            if (places == gram_ends_.end()) {
                continue;
            }
            for (const size_t end : places->second) {
                const auto has_gram = [&](const Match &match) {
                    return match.range.last + stored_end == match.stored_end + end && match.range.first < end &&
                           end <= match.range.last;
                };
                if (std::none_of(matches.begin(), matches.end(), has_gram)) {
                    matches.push_back(extend(stored, stored_end, end));
                }
            }
        }
        return matches;
    }

  private:
    static uint64_t hash_of_gram(const Tokens &tokens, size_t end) {
        return checksum({&tokens[end - kGramTokens], kGramTokens * sizeof(int32_t)});
    }

    // The match around a position of each sequence.
    Match extend(const Tokens &stored, size_t in_stored, size_t in_prompt) const {
        size_t n_before = 0;
        while (n_before < std::min(in_stored, in_prompt) &&
               stored[in_stored - n_before - 1] == prompt_[in_prompt - n_before - 1]) {
            ++n_before;
        }
        size_t n_after = 0;
        while (in_stored + n_after < stored.size() && in_prompt + n_after < prompt_.size() &&
               stored[in_stored + n_after] == prompt_[in_prompt + n_after]) {
            ++n_after;
        }
        return {{in_prompt - n_before, in_prompt + n_after}, in_stored + n_after};
    }

    const Tokens &prompt_;
    std::unordered_map<uint64_t, std::vector<size_t>> gram_ends_;
};

std::vector<Match> find_matches(const PrefixCache &cache, const PromptIndex &index, size_t max_tokens) {
    std::vector<Match> matches;
    const std::optional<Digest> root = cache.root().find(cache.store());
    if (!root) {
        return matches;
    }
    const auto search_chunk = [&](const Tokens &stored, const store::Row &chunk) {
        // After an image, a token's position need not be its index.
        if (chunk.level > cache.chunk_level() || first_medium(stored) < stored.size()) {
            return;
        }
        for (Match match : index.matches_in(stored, chunk.begin)) {
            match.chunk = chunk.id;
            matches.push_back(match);
        }
    };
    store::for_each_recent_chunk(cache.store(), *root, max_tokens, search_chunk);
    return matches;
}

// Cuts a match down to the longest part that lies in one of the free ranges.
Match longest_free_part(Match match, const std::vector<Range> &free_ranges) {
    Range longest{match.range.last, match.range.last};
    for (const Range &free : free_ranges) {
        const Range part{std::max(match.range.first, free.first), std::min(match.range.last, free.last)};
        if (part.last > part.first + longest.size()) {
            longest = part;
        }
    }
    match.stored_end -= match.range.last - longest.last;
    match.range = longest;
    return match;
}

// Takes the best match again and again, of what is left of them.
std::vector<Match> choose_matches(std::priority_queue<Match> candidates, Range wanted) {
    std::vector<Match> chosen;
    std::vector<Range> free_ranges{wanted};
    while (!candidates.empty() && candidates.top().range.size() >= kMinSpanTokens) {
        const Match best = candidates.top();
        candidates.pop();
        const Match part = longest_free_part(best, free_ranges);
        if (part.range.size() < best.range.size()) {
            candidates.push(part);
            continue;
        }
        const auto around = std::find_if(free_ranges.begin(), free_ranges.end(), [&](const Range &free) {
            return free.first <= best.range.first && best.range.last <= free.last;
        });
        const Range after{best.range.last, around->last};
        around->last = best.range.first;
        free_ranges.push_back(after);
        chosen.push_back(best);
    }
    std::sort(chosen.begin(), chosen.end(),
              [](const Match &a, const Match &b) { return a.range.first < b.range.first; });
    return chosen;
}

} // namespace

std::vector<Span> find_spans(const SpanSources &sources, const Tokens &prompt, Range wanted, size_t n_margin) {
    const PromptIndex index(prompt, wanted.first);
    const size_t max_tokens = std::max(kMinSearchedTokens, kSearchedPrompts * prompt.size());
    std::priority_queue<Match> candidates;
    for (const auto &cache : {sources.exact, sources.approximate}) {
        for (Match match : find_matches(*cache, index, max_tokens)) {
            match.is_exact = cache == sources.exact;
            match.range.first = std::min(match.range.first + n_margin, match.range.last);
            candidates.push(match);
        }
    }

    std::vector<Span> spans;
    for (const Match &match : choose_matches(std::move(candidates), wanted)) {
        Span span{match.range, match.is_exact ? sources.exact : sources.approximate};
        span.path = span.cache->store().path_through(match.chunk);
        span.path.cut(match.stored_end);
        span.tokens = store::tokens_of(span.cache->store(), span.path.path);
        if (span.tokens.size() == match.stored_end) { // Otherwise it has just been evicted.
            spans.push_back(std::move(span));
        }
    }
    return spans;
}

} // namespace kvseq
