#include "model/geometry.h"

#include "model/gguf_file.h"

#include <cmath>

namespace kvseq {
namespace {

class GgmlConverter : public state::Converter {
  public:
    size_t bytes_for(int32_t type, size_t count) const override {
        if (std::string_view(cache_type_name(type)) == "other") {
            return 0;
        }
        const ggml_type_traits *traits = libllama().ggml_get_type_traits(static_cast<ggml_type>(type));
        return count % traits->blck_size == 0 ? count / traits->blck_size * traits->type_size : 0;
    }

    void to_floats(int32_t type, const void *from, float *to, size_t count) const override {
        kvseq::to_floats(static_cast<ggml_type>(type), from, to, count);
    }

    void from_floats(int32_t type, const float *from, void *to, size_t count) const override {
        if (type == GGML_TYPE_F32) {
            std::memcpy(to, from, count * sizeof(float));
        } else {
            libllama()
                .ggml_get_type_traits(static_cast<ggml_type>(type))
                ->from_float_ref(from, to, static_cast<int64_t>(count));
        }
    }
};

codec::Geometry heads_of(const state::Shape &shape, uint32_t head_k, const std::vector<float> &frequencies) {
    codec::Geometry geometry{{}, 1, frequencies};
    for (size_t layer = 0; layer < shape.n_layers(); ++layer) {
        const auto n_heads = static_cast<uint32_t>(head_k ? values_in(shape.tensors[layer]) / head_k : 0);
        const auto width_v = static_cast<uint32_t>(values_in(shape.tensors[shape.n_layers() + layer]));
        geometry.layers.push_back({n_heads, head_k, n_heads ? width_v / n_heads : 0});
    }
    return geometry;
}

} // namespace

const state::Converter &converter() {
    static const auto *const instance = new GgmlConverter; // never freed: a save may outlive main()
    return *instance;
}

void add_converter(state::Kv &kv) { kv.converter = &converter(); }

codec::Geometry geometry_of(const ModelFacts &facts, const state::Shape &shape) {
    return heads_of(shape, facts.head_k, facts.frequencies);
}

std::function<codec::Geometry(const state::Shape &)> window_geometry(const ModelFacts &facts) {
    return
        [facts](const state::Shape &shape) { return heads_of(shape, facts.window_head_k, facts.window_frequencies); };
}

void use_profile(codec::EncodeParams &encode_params, std::shared_ptr<const codec::Profile> profile,
                 std::optional<double> kl) {
    if (profile) {
        const codec::Fidelity &fidelity = profile->fidelity;
        encode_params.step = kl                                   ? fidelity.step_for(*kl)
                             : encode_params.level == Level::high ? fidelity.high_step
                                                                  : fidelity.compact_step;
    } else if (kl) {
        fail(KVSEQ_ERR_PROFILE, "aiming at a KL needs a profile: run `kvseq calibrate -m MODEL` first");
    }
    encode_params.profile = std::move(profile);
}

} // namespace kvseq
