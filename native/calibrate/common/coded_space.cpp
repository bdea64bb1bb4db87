#include "calibrate/common/coded_space.h"

#include "calibrate/common/importance_fit.h"
#include "calibrate/common/quantized_weights.h"
#include "codec/lossy/section.h"
#include "codec/lossy/sensitivity_transform.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvseq::calibrate {
namespace {

using codec::kOrderGroup;
using codec::StageModel;

// A layer's space, with its values still in the heads' order.
struct LayerSpace {
    std::vector<float> mean;
    QuantizedWeights basis;
    ImportanceFit importance;
    std::vector<float> group_variances;
};

// Gives each head a basis in which its metric is the identity, and whose axes are those of falling variance. Replaces
// the centred `vectors` with their coordinates.
QuantizedWeights fit_bases(const codec::Slice &layer, const std::vector<Matrix> &metrics, float metric_scale,
                           Matrix &vectors, Pool &pool) {
    std::vector<Matrix> bases(layer.n_parts());
    pool.each(bases.size(), [&](size_t part) {
        const size_t offset = layer.part_offset(part);
        Matrix metric = metrics[part];
        metric.scale(metric_scale);
        const Matrix whitening = whitening_basis(metric);
        const Matrix inverse = product(metric, whitening); // transposed, since whitening^T * metric * whitening = 1
        const Matrix head = vectors.column_range(offset, layer.part_size(part));
        const Matrix covariance = transposed_product(inverse, product(transposed_product(head, head), inverse));
        const Matrix axes = principal_axes(covariance);
        bases[part] = product(whitening, axes);

        const Matrix coordinates = product(head, product(inverse, axes));
        for (size_t row = 0; row < vectors.n_rows; ++row) {
            std::copy_n(coordinates[row], coordinates.n_columns, vectors[row] + offset);
        }
    });
    QuantizedWeights quantized;
    for (const Matrix &basis : bases) {
        quantized.append_i8(basis.transposed());
    }
    return quantized;
}

std::vector<float> group_variances(const Matrix &x) {
    std::vector<float> variances(x.n_columns / kOrderGroup);
    for (size_t row = 0; row < x.n_rows; ++row) {
        for (size_t group = 0; group < variances.size(); ++group) {
            const float *values = x[row] + group * kOrderGroup;
            variances[group] += dot(values, values, kOrderGroup) / static_cast<float>(kOrderGroup * x.n_rows);
        }
    }
    return variances;
}

std::vector<size_t> by_falling_variance(const std::vector<float> &variances) {
    std::vector<size_t> groups(variances.size());
    std::iota(groups.begin(), groups.end(), 0);
    std::stable_sort(groups.begin(), groups.end(), [&](size_t a, size_t b) { return variances[a] > variances[b]; });
    return groups;
}

LayerSpace fit_layer(const codec::Slice &layer, const Sensitivity &sensitivity, double kl_per_value,
                     const Samples &samples, Pool &pool) {
    const LayerSensitivity &measured = sensitivity.layers[layer.layer];
    LayerSpace space;
    Matrix x = samples.read(layer);
    space.mean = samples.centre(x);

    // Rounding adds a variance of a twelfth of the squared step. So under `metric_scale` times the metrics, a step of 1
    // costs the layer's share of the KL, if each token's step suits its cost.
    const auto n_visible = static_cast<double>(samples.document_length() - sensitivity.first_visible);
    const double layer_kl = kl_per_value * static_cast<double>(layer.width());
    const auto metric_scale = [&](float cost) { return static_cast<float>(n_visible * cost / (12 * layer_kl)); };

    // The scale depends on how well importance can be foreseen, and that is only known once there are coordinates.
    const float first_cost = typical_cost(measured.costs, sensitivity.first_visible, samples);
    space.basis = fit_bases(layer, measured.metrics, metric_scale(first_cost), x, pool);
    space.group_variances = group_variances(x);
    space.importance = fit_importance(x, by_falling_variance(space.group_variances), measured.costs,
                                      sensitivity.first_visible, samples, pool);

    const float growth = space.importance.unit_cost / first_cost;
    space.importance.allow_for_growth(growth);
    for (float &scale : space.basis.scales) {
        scale /= std::sqrt(growth);
    }
    for (float &variance : space.group_variances) {
        variance *= growth;
    }
    return space;
}

// Shares out joint values among the layers, until the mean squared width is that of `dims`. The groups that would take
// the most bits, for the products that they add, come first.
std::vector<size_t> choose_joint_widths(const std::vector<LayerSpace> &layers, const codec::ProfileDims &dims) {
    constexpr float kDistortion = 0.25F; // of a typical value, between the two levels
    std::vector<std::pair<float, size_t>> merits_and_layers;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
        std::vector<float> variances = layers[layer].group_variances;
        std::sort(variances.begin(), variances.end(), std::greater<>());
        for (size_t group = 1; group < std::min(variances.size(), dims.max_joint() / kOrderGroup); ++group) {
            merits_and_layers.emplace_back(std::log1p(variances[group] / kDistortion) / static_cast<float>(group),
                                           layer);
        }
    }
    std::sort(merits_and_layers.begin(), merits_and_layers.end(), std::greater<>());

    std::vector<size_t> widths(layers.size(), kOrderGroup);
    size_t squared_widths = layers.size() * kOrderGroup * kOrderGroup;
    for (const auto &[merit, layer] : merits_and_layers) {
        squared_widths += kOrderGroup * (2 * widths[layer] + kOrderGroup);
        if (squared_widths > layers.size() * dims.joint * dims.joint) {
            break;
        }
        widths[layer] += kOrderGroup;
    }
    return widths;
}

// Turns the rows' importances into CodedSpace::weights, which have a mean of 1. At a low rate, a row's bits go with its
// importance times its squared error. At a high rate they go with the logarithm, where importance drops out. Rows are
// of both kinds, and the square root lies between.
std::vector<float> row_weights(std::vector<float> importances, const Samples &samples) {
    for (size_t row = 0; row < importances.size(); ++row) {
        importances[row] = samples.is_sink(row) ? 0 : std::sqrt(importances[row]);
    }
    const float mean =
        std::accumulate(importances.begin(), importances.end(), 0.0F) / static_cast<float>(importances.size());
    for (float &weight : importances) {
        weight /= mean;
    }
    return importances;
}

} // namespace

std::vector<CodedSpace> fit_coded_spaces(codec::Profile &profile, const codec::ProfileDims &dims,
                                         const Sensitivity &sensitivity, double kl_per_value, const Samples &samples,
                                         Pool &pool) {
    std::vector<LayerSpace> layers;
    for (size_t layer = 0; layer < profile.stages.size(); ++layer) {
        layers.push_back(fit_layer(profile.geometry.whole(layer), sensitivity, kl_per_value, samples, pool));
    }
    const std::vector<size_t> joint_widths = choose_joint_widths(layers, dims);

    std::vector<CodedSpace> spaces;
    for (size_t stage = 0; stage < layers.size(); ++stage) {
        LayerSpace &layer = layers[stage];
        // The direct groups come first, and then the joint ones.
        std::vector<size_t> order = by_falling_variance(layer.group_variances);
        std::rotate(order.begin(), order.begin() + static_cast<ptrdiff_t>(joint_widths[stage] / kOrderGroup),
                    order.end());

        StageModel &model = profile.stages[stage];
        model.parts[StageModel::mean] = profile.keep(std::move(layer.mean));
        model.parts[StageModel::basis] = profile.keep(std::move(layer.basis.packed));
        model.parts[StageModel::basis_scale] = profile.keep(std::move(layer.basis.scales));
        model.parts[StageModel::order] = profile.keep(std::vector<uint32_t>(order.begin(), order.end()));
        model.parts[StageModel::importance] = profile.keep(layer.importance.weights_in(order));
        spaces.push_back({joint_widths[stage], row_weights(std::move(layer.importance.of_rows), samples)});
    }
    return spaces;
}

Matrix read_coded(const codec::Profile &profile, size_t stage, const Samples &samples, Pool &pool) {
    const codec::Slice slice = profile.geometry.slice(stage);
    const codec::lossy::SensitivityTransform transform(profile.stages[stage], slice);
    Matrix vectors = samples.read(slice);
    Matrix x(vectors.n_rows, vectors.n_columns);
    constexpr size_t kRowsPerTask = codec::lossy::kTileTokens;
    pool.each(ceil_div(x.n_rows, kRowsPerTask), [&](size_t task) {
        const size_t first = task * kRowsPerTask;
        transform.apply(vectors.rows().at(first), std::min(kRowsPerTask, x.n_rows - first), x.rows().at(first));
    });
    for (size_t row = 0; row < x.n_rows; ++row) {
        if (samples.is_sink(row)) {
            std::fill_n(x[row], x.n_columns, 0.0F);
        }
    }
    return x;
}

} // namespace kvseq::calibrate
