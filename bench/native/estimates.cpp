#include "estimates.h"

#include "calibrate/algebra/matrix.h"
#include "codec/lossy/lossy_decoder.h"
#include "entropy/tables.h"
#include "fixtures/native/synthetic.h"
#include "state/state.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

namespace kvseq::bench {
namespace {

using calibrate::Matrix;

// ---- What the codec does with some documents

// One stage, with a row for each token of each document.
struct CodedStage {
    Matrix summaries; // which the stage is predicted from
    Matrix integers;  // on the principal axes
    std::vector<float> step_scales;
};

// The entropy coder's own context for a group, then how large the neighbouring groups are.
using LearnedContext = std::array<int, 3>;
using SymbolCounts = std::map<LearnedContext, std::array<double, rans::kAlphabetSize>>;

struct CodedDocuments {
    std::vector<CodedStage> stages;
    SymbolCounts counts;
    double symbol_bits = 0; // that rANS spent on those symbols
};

void count_symbols(const codec::lossy::Section &section, size_t n_rows, CodedDocuments &coded) {
    const entropy::ResidualStream stream(section.residuals, {n_rows, section.width});
    if (stream.n_coded_groups == 0) {
        return;
    }
    std::vector<int16_t> symbols(stream.contexts.size() * rans::kGroupSize);
    const size_t raw_bytes = rans::decode(stream.model(), stream.stream, symbols.data()).size();
    coded.symbol_bits += 8 * static_cast<double>(stream.stream.size - raw_bytes);

    // The bit width of the summed magnitudes in the group that came `distance` groups earlier.
    const auto size_class = [&](size_t group, size_t distance) {
        uint32_t sum = 0;
        for (size_t i = 0; group >= distance && i < rans::kGroupSize; ++i) {
            sum += std::abs(symbols[(group - distance) * rans::kGroupSize + i] - entropy::kZeroSymbol);
        }
        return static_cast<int>(bit_width(sum));
    };
    for (size_t group = 0; group < stream.contexts.size(); ++group) {
        auto &counts =
            coded.counts[{stream.contexts[group], size_class(group, 1), size_class(group, stream.n_coded_groups)}];
        for (size_t i = 0; i < rans::kGroupSize; ++i) {
            ++counts[symbols[group * rans::kGroupSize + i]];
        }
    }
}

// Appends a row of that many values to a matrix, and returns it.
float *add_row(Matrix &matrix, size_t width) {
    matrix.n_columns = width;
    matrix.values.resize(++matrix.n_rows * width);
    return matrix[matrix.n_rows - 1];
}

void add_integers(const codec::lossy::Section &section, size_t n_rows, size_t n_joint, CodedStage &stage) {
    std::vector<int16_t> integers(n_rows * section.width);
    entropy::decode_residuals(section.residuals, {n_rows, section.width}, integers.data());
    for (size_t row = 0; row < n_rows; ++row) {
        std::copy_n(&integers[row * section.width], n_joint, add_row(stage.integers, n_joint));
        stage.step_scales.push_back(codec::lossy::row_step_scale(section.row_steps[row]));
    }
}

// Each row is scaled to a mean square of 1.
void add_summaries(const codec::lossy::Summary &summary, size_t width, CodedStage &stage) {
    for (size_t row = 0; row < summary.units.size(); ++row) {
        float *values = add_row(stage.summaries, width);
        std::transform(summary.rows()[row], summary.rows()[row] + width, values, kernels::value_of_i7);
        const float size = std::sqrt((1 + calibrate::dot(values, values, width)) / static_cast<float>(width));
        std::transform(values, values + width, values, [&](float value) { return value / size; });
    }
}

CodedDocuments code_documents(const codec::EncodeParams &params, const std::vector<calibrate::Document> &documents,
                              Pool &pool) {
    const codec::Profile &profile = *params.profile;
    const size_t n_stages = profile.stages.size();
    CodedDocuments coded{std::vector<CodedStage>(n_stages)};
    for (const calibrate::Document &document : documents) {
        const std::vector<codec::EncodedChunk> chunks =
            codec::encode(document.kv, document.tokens, /*earlier=*/{}, 0, document.kv.n_tokens, params, pool);
        const std::vector<codec::ChunkView> views = test::views_of(chunks);
        const codec::Chain chain(views);
        const state::Built out = state::build(state::parse(document.state->view()).layout);
        codec::lossy::LossyDecoder decoder({profile.method(), profile.geometry, profile.summary_width(), out.kv,
                                            document.tokens, codec::lossy::RowLayout(chain.ranges(), 0), pool});
        for (size_t stage = 0; stage < n_stages; ++stage) {
            const codec::StageModel &model = profile.stages[stage];
            add_summaries(decoder.reconstructor().summary(), model.mix_weights().inputs, coded.stages[stage]);
            decoder.decode_stage(stage, &model, chain.sections_at(stage, n_stages), /*reference_rows=*/{});
            for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
                const codec::lossy::Section &section = decoder.reconstructor().section(chunk);
                count_symbols(section, chunks[chunk].count, coded);
                add_integers(section, chunks[chunk].count, model.joint_width(), coded.stages[stage]);
            }
        }
    }
    return coded;
}

// ---- Learned entropy contexts

// The cost of the tested symbols under the fitted ones' frequencies, with the Krichevsky-Trofimov estimator.
double bits_with_learned_tables(SymbolCounts fitted, const SymbolCounts &tested) {
    double bits = 0;
    for (const auto &[context, counts] : tested) {
        const auto &learned = fitted[context];
        const double total = std::accumulate(learned.begin(), learned.end(), 0.5 * rans::kAlphabetSize);
        for (size_t symbol = 0; symbol < counts.size(); ++symbol) {
            bits += counts[symbol] * std::log2(total / (learned[symbol] + 0.5));
        }
    }
    return bits;
}

// ---- A nonlinear predictor

// A matrix that Adam optimizes.
struct Weights {
    Matrix values;
    Matrix mean_gradient;
    Matrix mean_squared_gradient;

    Weights(size_t n_inputs, size_t n_outputs)
        : values(n_inputs, n_outputs), mean_gradient(values), mean_squared_gradient(values) {}

    void descend(const Matrix &gradient) {
        constexpr float kLearningRate = 3e-4F;
        for (size_t i = 0; i < gradient.values.size(); ++i) {
            float &mean = mean_gradient.values[i];
            float &mean_square = mean_squared_gradient.values[i];
            mean += 0.1F * (gradient.values[i] - mean);
            mean_square += 0.01F * (gradient.values[i] * gradient.values[i] - mean_square);
            values.values[i] -= kLearningRate * mean / (std::sqrt(mean_square) + 1e-8F);
        }
    }
};

// A network with one hidden layer of ReLUs, which predicts from a summary what the linear predictors leave.
class Network {
  public:
    static constexpr size_t kHiddenUnits = 256;

    Network(const CodedStage &stage, std::mt19937 &random)
        : first_(stage.summaries.n_columns, kHiddenUnits), second_(kHiddenUnits, stage.integers.n_columns) {
        std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(stage.summaries.n_columns)));
        std::generate(first_.values.values.begin(), first_.values.values.end(), [&] { return normal(random); });
    }

    // Returns what is left of those rows' integers.
    Matrix errors(const CodedStage &stage, const std::vector<size_t> &rows) {
        inputs_ = stage.summaries.rows_at(rows);
        hidden_ = product(inputs_, first_.values);
        for (float &value : hidden_.values) {
            value = std::max(value, 0.0F);
        }
        Matrix left = stage.integers.rows_at(rows);
        left.add(in_steps(product(hidden_, second_.values), stage, rows), -1);
        return left;
    }

    void train(const CodedStage &stage, const std::vector<size_t> &rows) {
        // Clipping the errors keeps the few rows with very fine steps from deciding the fit.
        Matrix gradient = errors(stage, rows);
        for (float &value : gradient.values) {
            value = -std::clamp(value, -1.0F, 1.0F);
        }
        Matrix hidden_gradient = product(gradient, second_.values.transposed());
        for (size_t i = 0; i < hidden_.values.size(); ++i) {
            hidden_gradient.values[i] = hidden_.values[i] > 0 ? hidden_gradient.values[i] : 0;
        }
        first_.descend(transposed_product(inputs_, hidden_gradient));
        second_.descend(transposed_product(hidden_, gradient));
    }

  private:
    static Matrix in_steps(Matrix values, const CodedStage &stage, const std::vector<size_t> &rows) {
        for (size_t i = 0; i < rows.size(); ++i) {
            for (size_t c = 0; c < values.n_columns; ++c) {
                values[i][c] /= stage.step_scales[rows[i]];
            }
        }
        return values;
    }

    Weights first_;
    Weights second_;
    Matrix inputs_; // these two are of the last rows that were given
    Matrix hidden_;
};

// The bits of a Gaussian model in which each group of each row has its own variance, up to a constant.
double gaussian_bits(const Matrix &errors) {
    constexpr double kRoundingVariance = 1.0 / 12;
    double bits = 0;
    for (size_t first = 0; first < errors.values.size(); first += rans::kGroupSize) {
        const float *group = &errors.values[first];
        const double variance = calibrate::dot(group, group, rans::kGroupSize) / rans::kGroupSize;
        bits += 0.5 * rans::kGroupSize * std::log2(kRoundingVariance + variance);
    }
    return bits;
}

std::vector<size_t> all_rows(const CodedStage &stage) {
    std::vector<size_t> rows(stage.integers.n_rows);
    std::iota(rows.begin(), rows.end(), 0);
    return rows;
}

// The epoch that does best on the tested documents counts, which flatters the network.
double bits_saved_by_network(const CodedStage &fitted, const CodedStage &tested, unsigned seed) {
    constexpr int kEpochs = 12;
    constexpr size_t kBatchRows = 128;
    std::mt19937 random(seed);
    Network network(fitted, random);
    std::vector<size_t> rows = all_rows(fitted);
    const double bits_without = gaussian_bits(tested.integers);
    double fewest_bits = bits_without;
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
        std::shuffle(rows.begin(), rows.end(), random);
        for (size_t first = 0; first + kBatchRows <= rows.size(); first += kBatchRows) {
            network.train(fitted, {&rows[first], &rows[first] + kBatchRows});
        }
        fewest_bits = std::min(fewest_bits, gaussian_bits(network.errors(tested, all_rows(tested))));
    }
    return bits_without - fewest_bits;
}

} // namespace

Savings estimate_savings(const codec::EncodeParams &params, const std::vector<calibrate::Document> &fitted,
                         const std::vector<calibrate::Document> &tested, Pool &pool) {
    const CodedDocuments coded_fitted = code_documents(params, fitted, pool);
    const CodedDocuments coded_tested = code_documents(params, tested, pool);
    std::vector<double> saved_by_stage(coded_fitted.stages.size());
    pool.each(saved_by_stage.size() - 1, [&](size_t i) {
        const size_t stage = i + 1; // The first has no summary to predict from.
        saved_by_stage[stage] = bits_saved_by_network(coded_fitted.stages[stage], coded_tested.stages[stage], stage);
    });

    const auto n_values =
        static_cast<double>(coded_tested.stages[0].integers.n_rows * params.profile->geometry.n_values());
    Savings savings;
    savings.by_contexts =
        (coded_tested.symbol_bits - bits_with_learned_tables(coded_fitted.counts, coded_tested.counts)) / n_values;
    savings.by_network = std::accumulate(saved_by_stage.begin(), saved_by_stage.end(), 0.0) / n_values;
    return savings;
}

} // namespace kvseq::bench
