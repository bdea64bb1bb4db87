#include "llama/device.h"

#include "base/log.h"
#include "options/parse.h"

namespace kvseq {
namespace {

bool is_gpu(ggml_backend_dev_t device) {
    const auto type = libllama().ggml_backend_dev_type(device);
    return type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
}

} // namespace

std::shared_ptr<GgmlDevice> GgmlDevice::open(const ComputeOptions &options) {
    const std::string wanted = environment("KVSEQ_DEVICE");
    if (wanted == "none" || (wanted.empty() && options.n_gpu_layers.value_or(0) == 0)) {
        return nullptr;
    }
    const LlamaApi &llama = libllama();
    llama.llama_backend_init();
    std::string names = "none";
    for (size_t i = 0; i < llama.ggml_backend_dev_count(); ++i) {
        ggml_backend_dev_t device = llama.ggml_backend_dev_get(i);
        const std::string name = llama.ggml_backend_dev_name(device);
        if (name == wanted || (wanted.empty() && is_gpu(device))) {
            return std::make_shared<GgmlDevice>(device);
        }
        names += ", " + name;
    }
    if (!wanted.empty()) {
        warn("KVSEQ_DEVICE is '", wanted, "', which is not one of ", names, "; the codec stays on the CPU");
    }
    return nullptr;
}

bool GgmlDevice::multiply(const std::vector<uint16_t> &half_weights, const std::vector<float> &in, size_t depth,
                          std::vector<float> &out) {
    constexpr size_t kMaxNodes = 4;
    const LlamaApi &llama = libllama();
    const std::scoped_lock lock(mutex_);
    if (!back_end_) {
        back_end_.reset(llama.ggml_backend_dev_init(device_, nullptr));
        allocator_.reset(llama.ggml_gallocr_new(llama.ggml_backend_dev_buffer_type(device_)));
    }

    const size_t context_bytes =
        kMaxNodes * llama.ggml_tensor_overhead() + llama.ggml_graph_overhead_custom(kMaxNodes, /*grads=*/false);
    const Owned<ggml_context, &LlamaApi::ggml_free> context(
        llama.ggml_init({context_bytes, /*mem_buffer=*/nullptr, /*no_alloc=*/true}));
    const auto new_matrix = [&](ggml_type type, size_t n_values) {
        const auto n_rows = static_cast<int64_t>(n_values / depth);
        return llama.ggml_new_tensor_2d(context.get(), type, static_cast<int64_t>(depth), n_rows);
    };
    ggml_tensor *weights = new_matrix(GGML_TYPE_F16, half_weights.size());
    ggml_tensor *rows = new_matrix(GGML_TYPE_F32, in.size());
    ggml_tensor *sums = llama.ggml_mul_mat(context.get(), weights, rows);
    llama.ggml_prec_set_acc(sums, GGML_PREC_F32);
    if (!llama.ggml_backend_dev_supports_op(device_, sums)) {
        return false;
    }
    ggml_cgraph *graph = llama.ggml_new_graph_custom(context.get(), kMaxNodes, /*grads=*/false);
    llama.ggml_build_forward_expand(graph, sums);
    if (!back_end_ || !llama.ggml_gallocr_alloc_graph(allocator_.get(), graph)) {
        disable("it cannot be opened, or has no room");
        return false;
    }

    llama.ggml_backend_tensor_set(weights, half_weights.data(), 0, View(half_weights).size);
    llama.ggml_backend_tensor_set(rows, in.data(), 0, View(in).size);
    if (llama.ggml_backend_graph_compute(back_end_.get(), graph) != GGML_STATUS_SUCCESS) {
        disable("a product failed");
        return false;
    }
    llama.ggml_backend_tensor_get(sums, out.data(), 0, View(out).size);
    has_multiplied_ = true;
    return true;
}

void GgmlDevice::disable(const std::string &why) {
    const bool was_usable = is_usable_.exchange(false);
    if (was_usable) {
        note("the codec moves from ", name(), " to the CPU, with the same results: ", why);
    }
}

} // namespace kvseq
