// An Engine with no model behind it. Its KV at each position is a known function of all the tokens up to there, so a
// test can tell whether a sequence holds the right state.
#pragma once

#include "engine/engine.h"
#include "engine/tokenizer.h"
#include "model/facts.h"

#include <map>

namespace kvseq::test {

enum class Family : uint8_t {
    plain,     // attention alone
    hybrid,    // attention and recurrent state
    recurrent, // recurrent state alone
};
enum class Access : uint8_t { whole_sequences, ranges };

class FakeEngine final : public Engine, public Evaluator {
  public:
    // Engines with another `build` compute other values from the same tokens.
    FakeEngine(Family family, Access access, uint64_t build = 0);

    static ModelFacts facts();

    // How many tokens evaluate() has been given.
    size_t n_evaluated() const { return n_evaluated_; }
    // Whether the sequence holds exactly these tokens' state, with no value off by more than `tolerance`.
    bool holds(SeqId sequence, const Tokens &tokens, float tolerance = 0) const;
    // Writes fail if all sequences together would hold more tokens than this.
    void set_capacity(size_t n_tokens) { capacity_ = n_tokens; }

    const StateFormat &format() const override { return format_; }
    const ContextSizes &sizes() const override { return sizes_; }
    StateFormat probe(SeqId sequence) override;
    bool has_ranged_access() const override { return access_ == Access::ranges; }
    size_t length(SeqId sequence) const override;
    bool starts_at_zero(SeqId /*sequence*/) const override { return true; }
    size_t truncate(SeqId sequence, size_t n_tokens) override;
    Buffer<uint8_t> read(SeqId sequence, Range range) const override;
    size_t read_size(SeqId sequence, Range range) const override { return read(sequence, range).size(); }
    Buffer<uint8_t> read_checkpoint(SeqId sequence) const override;
    WritePlan plan_writes(Range missing) const override;
    WriteResult write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t n_held) override;
    std::string take_error() override { return ""; }

    // Fails the test unless the sequence holds exactly the positions before `range`.
    void evaluate(SeqId sequence, const Tokens &tokens, Range range) override;

  private:
    using Row = std::vector<uint16_t>; // one position of all the tensors

    struct RecurrentState {
        uint64_t n_tokens = 0;
        uint64_t hash = 0;
    };
    struct Sequence {
        std::vector<Row> rows;
        RecurrentState recurrent;
    };

    Sequence compute(const Tokens &tokens, size_t n_tokens) const;
    const Sequence &at(SeqId sequence) const { return sequences_.at(sequence); }
    size_t tokens_in_others(SeqId sequence) const;

    const Family family_;
    const Access access_;
    const uint64_t build_;
    StateFormat format_;
    ContextSizes sizes_;
    std::vector<Sequence> sequences_;
    size_t capacity_ = SIZE_MAX;
    size_t n_evaluated_ = 0;
};

// A token for each byte. A newline ends a message.
class FakeTokenizer final : public Tokenizer {
  public:
    Tokens tokenize(const std::string &text) const override { return {text.begin(), text.end()}; }
    std::string piece(int32_t token) const override { return {static_cast<char>(token)}; }
    std::string visible_piece(int32_t token) const override { return piece(token); }
    size_t size() const override { return 256; }
    std::set<int32_t> message_end_tokens() const override { return {'\n'}; }
};

} // namespace kvseq::test
