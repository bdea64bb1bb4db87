#include "model/gguf_file.h"

#include <algorithm>

namespace kvseq {
namespace {
constexpr gguf_init_params kMetadataOnly{true, nullptr};
}

GgufFile::GgufFile(const Path &path, kvseq_status status)
    : path_(path), context_(libllama().gguf_init_from_file(path.c_str(), kMetadataOnly)) {
    if (!context_) {
        fail(status, path.string(), " is not a readable GGUF file", llama_complaint());
    }
}

GgufFile::GgufFile(View bytes, const Path &path, kvseq_status status)
    : path_(path), context_(libllama().gguf_init_from_buffer(bytes.data, bytes.size, kMetadataOnly)) {
    if (!context_) {
        fail(status, path.string(), " is not a readable GGUF file", llama_complaint());
    }
}

bool GgufFile::has(const std::string &key) const { return libllama().gguf_find_key(context_.get(), key.c_str()) >= 0; }

std::string GgufFile::text(const std::string &key) const {
    const int64_t id = libllama().gguf_find_key(context_.get(), key.c_str());
    const bool found = id >= 0 && libllama().gguf_get_kv_type(context_.get(), id) == GGUF_TYPE_STRING;
    return found ? libllama().gguf_get_val_str(context_.get(), id) : "";
}

double GgufFile::number(const std::string &key, double otherwise) const {
    const int64_t id = libllama().gguf_find_key(context_.get(), key.c_str());
    const auto value = [&] { return libllama().gguf_get_val_data(context_.get(), id); };
    switch (id < 0 ? GGUF_TYPE_COUNT : libllama().gguf_get_kv_type(context_.get(), id)) {
    case GGUF_TYPE_UINT16:
        return load<uint16_t>(value());
    case GGUF_TYPE_UINT32:
        return load<uint32_t>(value());
    case GGUF_TYPE_INT32:
        return load<int32_t>(value());
    case GGUF_TYPE_FLOAT32:
        return load<float>(value());
    case GGUF_TYPE_ARRAY: {
        const View plain = array(key, GGUF_TYPE_UINT32, 4), items = plain.size ? plain : array(key, GGUF_TYPE_INT32, 4);
        const std::vector<int32_t> all = Reader(items).array<int32_t>(items.size / 4);
        return all.empty() ? otherwise : *std::max_element(all.begin(), all.end());
    }
    default:
        return otherwise;
    }
}

View GgufFile::array(const std::string &key, gguf_type type, size_t item_size) const {
    const int64_t id = libllama().gguf_find_key(context_.get(), key.c_str());
    if (id < 0 || libllama().gguf_get_kv_type(context_.get(), id) != GGUF_TYPE_ARRAY ||
        libllama().gguf_get_arr_type(context_.get(), id) != type) {
        return {};
    }
    return {libllama().gguf_get_arr_data(context_.get(), id),
            libllama().gguf_get_arr_n(context_.get(), id) * item_size};
}

std::optional<GgufFile::Tensor> GgufFile::tensor(const std::string &name) const {
    const gguf_context *context = context_.get();
    const int64_t id = libllama().gguf_find_tensor(context, name.c_str());
    if (id < 0) {
        return std::nullopt;
    }
    const int64_t *sizes = libllama().gguf_get_tensor_ne(context, id);
    return Tensor{libllama().gguf_get_tensor_type(context, id),
                  libllama().gguf_get_data_offset(context) + libllama().gguf_get_tensor_offset(context, id),
                  libllama().gguf_get_tensor_size(context, id), static_cast<size_t>(sizes[0]),
                  static_cast<size_t>(sizes[1] * sizes[2] * sizes[3])};
}

std::vector<float> GgufFile::read_floats(const Tensor &tensor) const {
    const Bytes raw = InputFile(path_).read(tensor.offset, tensor.bytes);
    std::vector<float> values(tensor.columns * tensor.rows);
    to_floats(tensor.type, raw.data(), values.data(), values.size());
    return values;
}

void to_floats(ggml_type type, const void *from, float *to, size_t count) {
    const ggml_type_traits *traits = libllama().ggml_get_type_traits(type);
    if (type == GGML_TYPE_F32) {
        std::memcpy(to, from, count * sizeof(float));
    } else if (traits->to_float) {
        traits->to_float(from, to, static_cast<int64_t>(count));
    } else {
        fail(KVSEQ_ERR_MODEL, "cannot read a tensor of type ", traits->type_name);
    }
}

} // namespace kvseq
