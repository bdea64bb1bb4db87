#include "model/gguf_file.h"

#include "model/ggml_log.h"
#include "model/ggml_types.h"

#include <algorithm>
#include <mutex>

namespace kvseq {
namespace {

// Keeps kvseq's private copy of ggml from printing, and returns the parameters that read a file's metadata alone.
gguf_init_params prepare_reader() {
    static std::once_flag log_is_set;
    std::call_once(log_is_set, ggml_log_set, keep_logged_error, nullptr);
    return {/*no_alloc=*/true, /*ctx=*/nullptr};
}

} // namespace

GgufFile::GgufFile(const Path &path, kvseq_status status)
    : path_(path), context_(gguf_init_from_file(path.c_str(), prepare_reader())) {
    require_parsed(status);
}

GgufFile::GgufFile(View bytes, const Path &name, kvseq_status status)
    : path_(name), context_(gguf_init_from_buffer(bytes.data, bytes.size, prepare_reader())) {
    require_parsed(status);
}

void GgufFile::require_parsed(kvseq_status status) const {
    if (!context_) {
        fail(status, path_.string(), " is not a readable GGUF file", take_logged_error());
    }
}

int64_t GgufFile::index_of(const std::string &key) const { return gguf_find_key(context_.get(), key.c_str()); }

bool GgufFile::has(const std::string &key) const { return index_of(key) >= 0; }

gguf_type GgufFile::type_of(const std::string &key) const {
    return has(key) ? gguf_get_kv_type(context_.get(), index_of(key)) : GGUF_TYPE_COUNT;
}

std::string GgufFile::text(const std::string &key) const {
    if (type_of(key) != GGUF_TYPE_STRING) {
        return "";
    }
    return gguf_get_val_str(context_.get(), index_of(key));
}

double GgufFile::number(const std::string &key, double otherwise) const {
    const auto value = [&] { return gguf_get_val_data(context_.get(), index_of(key)); };
    switch (type_of(key)) {
    case GGUF_TYPE_UINT16:
        return load<uint16_t>(value());
    case GGUF_TYPE_UINT32:
        return load<uint32_t>(value());
    case GGUF_TYPE_INT32:
        return load<int32_t>(value());
    case GGUF_TYPE_FLOAT32:
        return load<float>(value());
    case GGUF_TYPE_ARRAY: {
        const std::vector<int32_t> by_layer = integers(key);
        return by_layer.empty() ? otherwise : *std::max_element(by_layer.begin(), by_layer.end());
    }
    default:
        return otherwise;
    }
}

View GgufFile::array(const std::string &key, gguf_type type, size_t item_size) const {
    const int64_t index = index_of(key);
    if (type_of(key) != GGUF_TYPE_ARRAY || gguf_get_arr_type(context_.get(), index) != type) {
        return {};
    }
    return {gguf_get_arr_data(context_.get(), index), gguf_get_arr_n(context_.get(), index) * item_size};
}

std::vector<int32_t> GgufFile::integers(const std::string &key) const {
    View items = array(key, GGUF_TYPE_UINT32, sizeof(uint32_t));
    if (items.size == 0) {
        items = array(key, GGUF_TYPE_INT32, sizeof(int32_t));
    }
    return Reader(items).array<int32_t>(items.size / sizeof(int32_t));
}

std::vector<std::string> GgufFile::texts(const std::string &key) const {
    const int64_t index = index_of(key);
    if (type_of(key) != GGUF_TYPE_ARRAY || gguf_get_arr_type(context_.get(), index) != GGUF_TYPE_STRING) {
        return {};
    }
    std::vector<std::string> items(gguf_get_arr_n(context_.get(), index));
    for (size_t i = 0; i < items.size(); ++i) {
        items[i] = gguf_get_arr_str(context_.get(), index, i);
    }
    return items;
}

std::optional<GgufFile::Tensor> GgufFile::tensor(const std::string &name) const {
    const gguf_context *context = context_.get();
    const int64_t index = gguf_find_tensor(context, name.c_str());
    if (index < 0) {
        return std::nullopt;
    }
    const int64_t *dimensions = gguf_get_tensor_ne(context, index);
    Tensor found;
    found.type = gguf_get_tensor_type(context, index);
    found.offset = gguf_get_data_offset(context) + gguf_get_tensor_offset(context, index);
    found.bytes = gguf_get_tensor_size(context, index);
    found.columns = dimensions[0];
    found.rows = dimensions[1] * dimensions[2] * dimensions[3];
    return found;
}

std::vector<float> GgufFile::read_floats(const Tensor &tensor) const {
    const Bytes raw = InputFile(path_).read(tensor.offset, tensor.bytes);
    std::vector<float> values(tensor.columns * tensor.rows);
    dequantize(tensor.type, raw.data(), values.data(), values.size());
    return values;
}

} // namespace kvseq
