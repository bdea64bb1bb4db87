#include "model/ggml_types.h"

#include "options/cache_types.h"

namespace kvseq {
namespace {

const ggml_type_traits &traits_of(int32_t type) { return *ggml_get_type_traits(static_cast<ggml_type>(type)); }

class GgmlConverter : public state::Converter {
  public:
    size_t bytes_for(int32_t type, size_t count) const override {
        if (!is_cache_type(type)) {
            return 0;
        }
        const ggml_type_traits &traits = traits_of(type);
        if (count % traits.blck_size != 0) {
            return 0;
        }
        return count / traits.blck_size * traits.type_size;
    }

    void to_floats(int32_t type, const void *from, float *to, size_t count) const override {
        dequantize(static_cast<ggml_type>(type), from, to, count);
    }

    void from_floats(int32_t type, const float *from, void *to, size_t count) const override {
        if (type == GGML_TYPE_F32) {
            std::memcpy(to, from, count * sizeof(float));
        } else {
            traits_of(type).from_float_ref(from, to, static_cast<int64_t>(count));
        }
    }
};

} // namespace

void dequantize(ggml_type type, const void *from, float *to, size_t count) {
    const ggml_type_traits &traits = traits_of(type);
    if (type == GGML_TYPE_F32) {
        std::memcpy(to, from, count * sizeof(float));
    } else if (traits.to_float) {
        traits.to_float(from, to, static_cast<int64_t>(count));
    } else {
        fail(KVSEQ_ERR_MODEL, "cannot read a tensor of type ", traits.type_name);
    }
}

const state::Converter &converter() {
    static const auto *const instance = new GgmlConverter; // never freed: a save may outlive main()
    return *instance;
}

void add_converter(state::Kv &kv) { kv.converter = &converter(); }

size_t values_per_row(const state::TensorShape &tensor) {
    if (tensor.type >= GGML_TYPE_COUNT) {
        return 0;
    }
    const ggml_type_traits &traits = traits_of(tensor.type);
    if (traits.type_size == 0 || tensor.row_bytes % traits.type_size != 0) {
        return 0;
    }
    return tensor.row_bytes / traits.type_size * traits.blck_size;
}

size_t values_per_token(const state::Shape &shape) {
    size_t sum = 0;
    for (const state::TensorShape &tensor : shape.tensors) {
        sum += values_per_row(tensor);
    }
    return sum;
}

void set_cache_types(ContextOptions &context, const state::Shape &shape) {
    context.type_k = static_cast<ggml_type>(shape.tensors.front().type);
    context.type_v = shape.has_values() ? static_cast<ggml_type>(shape.tensors.back().type) : context.type_k;
}

} // namespace kvseq
