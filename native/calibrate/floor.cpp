#include "calibrate/floor.h"

#include "calibrate/algebra/softmax.h"
#include "entropy/rans/wide.h"

#include <algorithm>
#include <cmath>

namespace kvseq::calibrate {
namespace {

// The model's next-token distribution, as a rANS frequency table. The encoder and the decoder both evaluate one token
// at a time, so that they round alike.
class NextTokenTable {
  public:
    // Empties the context.
    explicit NextTokenTable(const LlamaContext &context)
        : context_(context), weights_(vocabulary_size(context.get())), first_slots_(weights_.size() + 1) {
        context.clear();
    }

    // Evaluates tokens[position], and becomes the distribution of the token after it. Positions must come in order.
    void advance(const Tokens &tokens, size_t position) {
        context_.evaluate(tokens, position, position + 1, /*logits_from=*/position);
        const float *logits = libllama().llama_get_logits_ith(context_.get(), -1);
        total_weight_ = softmax_weights(logits, weights_.size(), /*temperature=*/1, weights_.data());
        if (!std::isfinite(total_weight_)) {
            fail(KVSEQ_ERR_MODEL, "this model's logits are not finite");
        }

        // Every token gets one slot, so that any can be coded, and its share of these. The sum stays under 2^31.
        constexpr double kSharedSlots = 2e9;
        const double slots_per_weight = kSharedSlots / total_weight_;
        for (size_t token = 0; token < weights_.size(); ++token) {
            const uint32_t n_slots = 1 + static_cast<uint32_t>(weights_[token] * slots_per_weight);
            first_slots_[token + 1] = first_slots_[token] + n_slots;
        }
    }

    double surprisal_bits(int32_t token) const {
        constexpr double kMinProbability = 1e-45; // Below about this, a float's weight is 0.
        return -std::log2(std::max(weights_[token] / total_weight_, kMinProbability));
    }

    uint32_t total_slots() const { return first_slots_.back(); }

    rans::SlotRange share_of(int32_t token) const {
        return {first_slots_[token], first_slots_[token + 1] - first_slots_[token], total_slots()};
    }

    int32_t token_at(uint32_t slot) const {
        const auto next = std::upper_bound(first_slots_.begin(), first_slots_.end(), slot);
        return static_cast<int32_t>(next - first_slots_.begin() - 1);
    }

  private:
    const LlamaContext &context_;
    std::vector<float> weights_;
    double total_weight_ = 0;
    std::vector<uint32_t> first_slots_; // of each token, and then the total
};

// Throws unless `stream` decodes to all the tokens after the first.
void require_decodable(const LlamaContext &context, View stream, const Tokens &tokens, Progress &progress) {
    rans::WideDecoder decoder(stream);
    NextTokenTable table(context);
    Tokens decoded{tokens[0]};
    for (size_t position = 1; position < tokens.size(); ++position) {
        table.advance(decoded, position - 1);
        const int32_t token = table.token_at(decoder.peek(table.total_slots()));
        if (token != tokens[position]) {
            fail(KVSEQ_ERR_LLAMA,
                 "this back end does not repeat its own arithmetic, so the floor cannot be reached on it");
        }
        decoder.take(table.share_of(token));
        decoded.push_back(token);
        progress.advance(kFloorCost / 2);
    }
    decoder.finish();
}

} // namespace

EntropyFloor measure_floor(const LlamaContext &context, const Tokens &tokens, Progress &progress) {
    const auto n_predicted = static_cast<double>(tokens.size() - 1);
    EntropyFloor floor;
    std::vector<rans::SlotRange> symbols;
    NextTokenTable table(context);
    for (size_t position = 1; position < tokens.size(); ++position) {
        table.advance(tokens, position - 1);
        symbols.push_back(table.share_of(tokens[position]));
        floor.surprisal += table.surprisal_bits(tokens[position]) / n_predicted;
        progress.advance(kFloorCost / 2);
    }

    const Bytes stream = rans::encode_wide(symbols);
    require_decodable(context, stream, tokens, progress);
    floor.coded = 8 * static_cast<double>(stream.size()) / n_predicted;
    return floor;
}

} // namespace kvseq::calibrate
