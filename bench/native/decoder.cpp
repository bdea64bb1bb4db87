// The time of each step of the calibrated decoder, on one thread, with the work that the step has to do.
#include "base/files.h"
#include "bench.h"
#include "codec/container.h"
#include "codec/lossy/coding_model.h"
#include "codec/lossy/lossy_decoder.h"
#include "model/profiles.h"

#include <array>

namespace kvseq::bench {
namespace {

using codec::lossy::Reconstructor;

enum Step : uint8_t {
    entropy_decoding,
    along_sequence,
    across_layers,
    axes,
    summary,
    direct,
    bases,
    into_cache,
    n_steps
};

struct StepCost {
    const char *name = nullptr;
    double seconds = 0;
    double multiply_adds = 0; // in integer matrix products
    double bytes = 0;         // that the step writes, besides its products
};

using StepCosts = std::array<StepCost, n_steps>;

template <class Body> void add_time(StepCost &cost, const Body &body) {
    const Stopwatch watch;
    body();
    cost.seconds += watch.seconds();
}

void add_work_of_stage(const Reconstructor &stage, StepCosts &costs) {
    const codec::StageModel &model = *stage.model();
    const size_t n_rows = stage.layout().n_rows;
    const auto f16_bytes = static_cast<double>(n_rows * stage.width() * sizeof(uint16_t));
    costs[entropy_decoding].bytes += f16_bytes;
    costs[along_sequence].bytes += f16_bytes;
    costs[summary].bytes += static_cast<double>(n_rows * (stage.joint_width() * sizeof(float) + model.summary_width()));
    costs[direct].bytes += static_cast<double>(n_rows * stage.direct_width() * sizeof(float));
    costs[direct].multiply_adds += static_cast<double>(n_rows * model.parts[codec::StageModel::direct_mix].size);
    costs[into_cache].bytes += f16_bytes;
    costs[across_layers].multiply_adds += static_cast<double>(n_rows * model.parts[codec::StageModel::mix].size);
    costs[axes].multiply_adds += static_cast<double>(n_rows * model.parts[codec::StageModel::axes].size);
    costs[bases].multiply_adds += static_cast<double>(n_rows * model.parts[codec::StageModel::basis].size);
}

// Takes the steps of LossyDecoder::decode_stage(). With one thread, a batch is a tile.
void time_stage(Reconstructor &stage, const std::vector<View> &sections, StepCosts &costs) {
    size_t n_live_columns = 0;
    add_time(costs[entropy_decoding], [&] {
        for (size_t chunk = 0; chunk < sections.size(); ++chunk) {
            n_live_columns = std::max(n_live_columns, stage.read_section(chunk, sections[chunk]));
        }
    });
    add_time(costs[along_sequence], [&] {
        stage.for_each_column_block(0, n_live_columns,
                                    [&](auto &block) { stage.reconstruct_residuals(sections.size(), block); });
    });
    const Rows<float> values = stage.scratch(Reconstructor::Scratch::values);
    for (const codec::lossy::Batch &batch : stage.batches()) {
        const codec::lossy::Tile &tile = batch.tiles.front();
        add_time(costs[across_layers], [&] { stage.predict_values(batch, values); });
        add_time(costs[axes], [&] { stage.add_joint_residuals(batch, values); });
        add_time(costs[summary], [&] {
            stage.add_tile_means(batch, stage.joint(), values);
            stage.write_summary(batch, values);
        });
        add_time(costs[direct], [&] {
            stage.add_direct_prediction(batch, values);
            stage.add_direct_residuals(batch, values);
            stage.add_tile_means(batch, stage.direct(), values);
        });
        add_time(costs[bases], [&] { undo_sensitivity_transform(stage, batch, values); });
        add_time(costs[into_cache], [&] { write_tile(stage, tile, values); });
    }
}

StepCosts time_decoder(const codec::Container &container, const codec::lossy::CodingModel &model,
                       const state::Kv &out) {
    StepCosts costs{{{"entropy decoding"},
                     {"prediction along the sequence"},
                     {"prediction across layers"},
                     {"principal axes"},
                     {"the summary"},
                     {"direct values"},
                     {"the heads' bases"},
                     {"RoPE and f16"}}};
    Pool pool(1);
    const codec::Chain chain(container.chunks);
    Reconstructor reconstructor(model.method(), model.geometry, model.summary_width(), out, container.tokens,
                                codec::lossy::RowLayout(chain.ranges(), /*n_context=*/0), pool);
    const size_t n_stages = model.geometry.n_stages();
    for (size_t stage = 0; stage < n_stages; ++stage) {
        reconstructor.begin_stage(stage, model.maps(stage), /*reference_rows=*/{});
        time_stage(reconstructor, chain.sections_at(stage, n_stages), costs);
        add_work_of_stage(reconstructor, costs);
    }
    return costs;
}

} // namespace

Json decoder(const Path &packed) {
    const Buffer<uint8_t> file = InputFile(packed).read_all();
    const codec::Container container = codec::Container::read(file.view());
    const std::vector<codec::Chain> chains = codec::Chain(container.chunks).independent_chains();
    if (chains.size() != 1 || chains[0].payloads[0].method != codec::Method::calibrated) {
        fail(KVSEQ_ERR_ARGUMENT, "the file must hold one segment, coded with a profile");
    }
    Profiles profiles(Settings().store);
    const auto model = codec::lossy::CodingModel::read(chains[0].payloads[0], profiles.source());

    constexpr int kRuns = 5; // All but the first find the state's pages in memory.
    const state::Built state = state::build(container.layout);
    StepCosts best = time_decoder(container, model, state.kv);
    for (int run = 1; run < kRuns; ++run) {
        const StepCosts costs = time_decoder(container, model, state.kv);
        for (size_t step = 0; step < n_steps; ++step) {
            best[step].seconds = std::min(best[step].seconds, costs[step].seconds);
        }
    }
    Pool pool(0);
    if (codec::unpack(container, profiles.source(), nullptr, pool).view().copy() != state.bytes.view().copy()) {
        fail(KVSEQ_ERR_INTERNAL, "the steps that were timed are not the decoder's");
    }

    Json rows = Json::array();
    for (const StepCost &cost : best) {
        rows.push_back(
            {{"step", cost.name}, {"seconds", cost.seconds}, {"MACs", cost.multiply_adds}, {"bytes", cost.bytes}});
    }
    return rows;
}

} // namespace kvseq::bench
