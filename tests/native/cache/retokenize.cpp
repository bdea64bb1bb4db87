// Text is matched across tokenizations, and nothing but text is.
#include "cache/retokenize.h"

#include "fixtures/native/check.h"

namespace kvseq::test {
namespace {

// Every text of up to three of the letters a and b, and then a control token that is spelled as one of them.
class SmallVocabulary final : public Tokenizer {
  public:
    static constexpr int32_t kControl = 14;

    Tokens tokenize(const std::string & /*text*/) const override { return {}; }
    std::string piece(int32_t token) const override { return pieces_.at(token); }
    std::string visible_piece(int32_t token) const override { return token == kControl ? "" : piece(token); }
    size_t size() const override { return pieces_.size(); }
    std::set<int32_t> message_end_tokens() const override { return {}; }

    Tokens cut_at_random(const std::string &text, Random &random) const {
        Tokens tokens;
        for (size_t at = 0; at < text.size(); at += pieces_[tokens.back()].size()) {
            const auto found = std::find(pieces_.begin(), pieces_.end(), text.substr(at, 1 + random() % 3));
            tokens.push_back(static_cast<int32_t>(found - pieces_.begin()));
        }
        return tokens;
    }

  private:
    std::vector<std::string> pieces_{"a",   "b",   "aa",  "ab",  "ba",  "bb",  "aaa", "aab",
                                     "aba", "abb", "baa", "bab", "bba", "bbb", "ab"};
};

std::string random_text(size_t size, Random &random) {
    std::string text;
    while (text.size() < size) {
        text += random() % 2 == 0 ? 'a' : 'b';
    }
    return text;
}

} // namespace

TEST(retokenizing_keeps_the_text_and_takes_the_known_tokens) {
    const SmallVocabulary vocabulary;
    const TokenTexts texts(vocabulary);
    Random random(1);
    for (int trial = 0; trial < 500; ++trial) {
        const std::string shared = random_text(random() % 30, random);
        const Tokens known_start = vocabulary.cut_at_random(shared, random);
        Tokens known = known_start;
        Tokens prompt = vocabulary.cut_at_random(shared, random);
        for (Tokens *tokens : {&known, &prompt}) {
            const Tokens rest = vocabulary.cut_at_random(random_text(random() % 10, random), random);
            tokens->insert(tokens->end(), rest.begin(), rest.end());
        }

        const Tokenization result = retokenize_as(prompt, known, texts);
        CHECK(vocabulary.text(result.tokens, 0, SIZE_MAX) == vocabulary.text(prompt, 0, SIZE_MAX));
        CHECK(result.n_known >= known_start.size());
        CHECK(common_prefix(result.tokens, known) == result.n_known);
    }
}

TEST(retokenizing_never_matches_text_with_a_control_token_or_a_medium) {
    const TokenTexts texts{SmallVocabulary()};
    const Tokens text{1, 0, 1, 1};
    for (const int32_t other : {SmallVocabulary::kControl, -7}) {
        const Tokens marked{1, other, 1};
        CHECK(retokenize_as(text, marked, texts).tokens == text);
        CHECK(retokenize_as(marked, text, texts).tokens == marked);
    }
}

} // namespace kvseq::test
