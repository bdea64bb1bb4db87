#include "calibrate/floor.h"

#include "entropy/rans/wide.h"

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {
namespace {

constexpr double kSlots = 2e9; // under 2^31, with room for one more for each token

// The model's next-token distribution, as slots. Both sides evaluate one token at a time, so they round alike.
class Odds {
  public:
    explicit Odds(const LlamaContext &runner)
        : runner_(runner), weights_(vocabulary_size(runner.get())), starts_(weights_.size() + 1) {
        runner.clear();
    }

    void after(const Tokens &tokens, size_t count) {
        runner_.evaluate(tokens, count - 1, count, count - 1);
        const float *logits = libllama().llama_get_logits_ith(runner_.get(), -1);
        const float top = *std::max_element(logits, logits + weights_.size());
        sum_ = 0;
        for (size_t i = 0; i < weights_.size(); ++i) {
            sum_ += weights_[i] = std::exp(logits[i] - top);
        }
        if (!std::isfinite(sum_)) {
            fail(KVSEQ_ERR_MODEL, "this model's logits are not finite");
        }
        for (size_t i = 0; i < weights_.size(); ++i) {
            starts_[i + 1] = starts_[i] + 1 + static_cast<uint32_t>(weights_[i] * (kSlots / sum_));
        }
    }
    double surprisal(int32_t token) const { return -std::log2(std::max(weights_[token] / sum_, 1e-45)); }
    rans::Share share(int32_t token) const { return {starts_[token], starts_[token + 1] - starts_[token], total()}; }
    uint32_t total() const { return starts_.back(); }
    int32_t owner(uint32_t slot) const {
        return static_cast<int32_t>(std::upper_bound(starts_.begin(), starts_.end(), slot) - starts_.begin() - 1);
    }

  private:
    const LlamaContext &runner_;
    std::vector<float> weights_;
    std::vector<uint32_t> starts_;
    double sum_ = 0;
};

} // namespace

Floor measure_floor(const LlamaContext &runner, const Tokens &tokens, Progress &progress) {
    const auto count = static_cast<double>(tokens.size() - 1);
    Floor floor;
    std::vector<rans::Share> symbols;
    Odds encoding(runner);
    for (size_t i = 1; i < tokens.size(); ++i) {
        encoding.after(tokens, i);
        symbols.push_back(encoding.share(tokens[i]));
        floor.surprisal += encoding.surprisal(tokens[i]) / count;
        progress.advance(kFloorCost / 2);
    }
    const Bytes coded = rans::encode_wide(symbols);
    floor.coded = 8 * static_cast<double>(coded.size()) / count;

    rans::WideDecoder stream(coded);
    Odds decoding(runner);
    for (Tokens decoded{tokens[0]}; decoded.size() < tokens.size(); progress.advance(kFloorCost / 2)) {
        decoding.after(decoded, decoded.size());
        decoded.push_back(decoding.owner(stream.peek(decoding.total())));
        if (decoded.back() != tokens[decoded.size() - 1]) {
            fail(KVSEQ_ERR_LLAMA,
                 "this back end does not repeat its own arithmetic, so the floor cannot be reached on it");
        }
        stream.take(decoding.share(decoded.back()));
    }
    stream.finish();
    return floor;
}

} // namespace kvseq::calibrate
