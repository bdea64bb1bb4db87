#include "llama/device.h"

#include "base/log.h"

namespace kvseq {

std::shared_ptr<GgmlDevice> GgmlDevice::open(const Settings &settings) {
    const std::string named = environment("KVSEQ_DEVICE");
    if (named == "none" || (named.empty() && settings.n_gpu_layers.value_or(0) == 0)) {
        return nullptr;
    }
    libllama().llama_backend_init();
    std::string known = "none";
    for (size_t i = 0; i < libllama().ggml_backend_dev_count(); ++i) {
        const auto found = std::make_shared<GgmlDevice>(libllama().ggml_backend_dev_get(i));
        const auto type = libllama().ggml_backend_dev_type(found->device_);
        const bool is_gpu = type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
        if (named.empty() ? is_gpu : named == found->name()) {
            return found;
        }
        known += ", " + found->name();
    }
    if (!named.empty()) {
        warn("KVSEQ_DEVICE is '", named, "', which is not one of ", known, "; the codec stays on the CPU");
    }
    return nullptr;
}

bool GgmlDevice::multiply(const std::vector<uint16_t> &half_weights, const std::vector<float> &in, size_t depth,
                          std::vector<float> &out) {
    constexpr size_t kNodes = 4;
    const std::scoped_lock lock(mutex_);
    if (!back_end_) {
        back_end_.reset(libllama().ggml_backend_dev_init(device_, nullptr));
        allocator_.reset(libllama().ggml_gallocr_new(libllama().ggml_backend_dev_buffer_type(device_)));
    }
    const Owned<ggml_context, &LlamaApi::ggml_free> context(libllama().ggml_init(
        {kNodes * libllama().ggml_tensor_overhead() + libllama().ggml_graph_overhead_custom(kNodes, false), nullptr,
         true}));
    const auto matrix = [&](ggml_type type, size_t count) {
        return libllama().ggml_new_tensor_2d(context.get(), type, static_cast<int64_t>(depth),
                                             static_cast<int64_t>(count / depth));
    };
    ggml_tensor *weights = matrix(GGML_TYPE_F16, half_weights.size()), *rows = matrix(GGML_TYPE_F32, in.size());
    ggml_tensor *sums = libllama().ggml_mul_mat(context.get(), weights, rows);
    libllama().ggml_prec_set_acc(sums, GGML_PREC_F32);
    if (!libllama().ggml_backend_dev_supports_op(device_, sums)) {
        return false;
    }
    ggml_cgraph *graph = libllama().ggml_new_graph_custom(context.get(), kNodes, false);
    libllama().ggml_build_forward_expand(graph, sums);
    if (!back_end_ || !libllama().ggml_gallocr_alloc_graph(allocator_.get(), graph)) {
        give_up("it cannot be opened, or has no room");
        return false;
    }
    libllama().ggml_backend_tensor_set(weights, half_weights.data(), 0, View(half_weights).size);
    libllama().ggml_backend_tensor_set(rows, in.data(), 0, View(in).size);
    if (libllama().ggml_backend_graph_compute(back_end_.get(), graph) != GGML_STATUS_SUCCESS) {
        give_up("a product failed");
        return false;
    }
    libllama().ggml_backend_tensor_get(sums, out.data(), 0, View(out).size);
    is_used_ = true;
    return true;
}

void GgmlDevice::give_up(const std::string &why) {
    if (is_usable_.exchange(false)) {
        note("the codec moves from ", name(), " to the CPU, with the same results: ", why);
    }
}

} // namespace kvseq
