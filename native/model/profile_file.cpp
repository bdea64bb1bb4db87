#include "model/profile_file.h"

#include "model/gguf_file.h"

namespace kvseq {
namespace {

using codec::StageModel;

constexpr size_t kTensorAlignment = 32; // GGUF's default
constexpr size_t kIdTensorBytes = kTensorAlignment;

// The names of the sliding window's tensors start with this, and those of the other layers with nothing.
constexpr const char *kWindowPrefix = "window.";

constexpr const char *kPrivateKey = "kvseq.private";
constexpr const char *kAutomaticBitsKey = "kvseq.automatic_bits";

std::string tensor_name(const char *prefix, size_t stage, size_t part) {
    return join(prefix, "stage.", stage, ".", StageModel::kNames[part]);
}

ggml_type type_of(size_t part) {
    if (part == StageModel::order) {
        return GGML_TYPE_I32;
    }
    return StageModel::is_float(part) ? GGML_TYPE_F32 : GGML_TYPE_I8;
}

// Returns a geometry with no layers if the key is absent.
codec::Geometry read_geometry(const GgufFile &gguf, const char *key) {
    const View bytes = gguf.array(key, GGUF_TYPE_UINT8, 1);
    if (bytes.size == 0) {
        return {};
    }
    Reader in(bytes);
    return codec::Geometry::read(in);
}

// The bytes of a tensor within `file`; none if there is no such tensor.
View tensor_bytes(const GgufFile &gguf, View file, const std::string &name) {
    const std::optional<GgufFile::Tensor> tensor = gguf.tensor(name);
    if (!tensor) {
        return {};
    }
    require_valid(tensor->offset % sizeof(float) == 0, "a tensor is misaligned");
    Reader in(file);
    in.take(tensor->offset);
    return in.take(tensor->bytes);
}

// Points the stages of a profile, whose geometry is set, at their tensors.
void read_stages(const GgufFile &gguf, View file, const char *prefix, kernels::Device *device,
                 codec::Profile &profile) {
    profile.stages.resize(profile.geometry.n_stages());
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        StageModel &model = profile.stages[stage];
        model.device = device;
        for (size_t part = 0; part < StageModel::n_parts; ++part) {
            model.parts[part] = tensor_bytes(gguf, file, tensor_name(prefix, stage, part));
        }
        require_valid(model.parts[StageModel::mean].size != 0, "a profile lacks a stage");
    }
    profile.check();
}

// ggml writes the metadata. The tensors' content is appended here, since ggml would need it in its own buffers.
class ProfileWriter {
  public:
    gguf_context *metadata() const { return gguf_.get(); }

    void add_geometry(const char *key, const codec::Geometry &geometry) {
        if (geometry.layers.empty()) {
            return;
        }
        Writer out;
        geometry.write(out);
        gguf_set_arr_data(metadata(), key, GGUF_TYPE_UINT8, out.bytes.data(), out.bytes.size());
    }

    // The profile must outlive the writer.
    void add_stages(const char *prefix, const codec::Profile &profile) {
        for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
            for (size_t part = 0; part < StageModel::n_parts; ++part) {
                const View content = profile.stages[stage].parts[part];
                if (content.size == 0) {
                    continue;
                }
                declare_tensor(tensor_name(prefix, stage, part), type_of(part), content.size);
                contents_.push_back(content);
            }
        }
    }

    Bytes finish() {
        declare_tensor("id", GGML_TYPE_I8, kIdTensorBytes);
        Writer out;
        out.bytes.resize(gguf_get_meta_size(metadata()));
        gguf_get_meta_data(metadata(), out.bytes.data());
        for (const View &content : contents_) {
            out.raw(content);
            out.bytes.resize(round_up(out.bytes.size(), kTensorAlignment));
        }
        out.put(digest(out.bytes));
        out.put(Digest());
        return std::move(out.bytes);
    }

  private:
    void declare_tensor(const std::string &name, ggml_type type, size_t bytes) {
        const ggml_context_ptr context(ggml_init({ggml_tensor_overhead(), /*mem_buffer=*/nullptr, /*no_alloc=*/true}));
        ggml_tensor *tensor =
            ggml_new_tensor_1d(context.get(), type, static_cast<int64_t>(bytes / ggml_type_size(type)));
        gguf_add_tensor(metadata(), ggml_set_name(tensor, name.c_str())); // copies the tensor's description
    }

    const gguf_context_ptr gguf_{gguf_init_empty()};
    std::vector<View> contents_;
};

} // namespace

Digest id_of_profile(View file) { return load<Digest>(file.data + file.size - kIdTensorBytes); }

ProfileOrigin ProfileOrigin::of(const Path &path) {
    try {
        const GgufFile gguf(path, KVSEQ_ERR_PROFILE);
        return {gguf.number(kPrivateKey) != 0, gguf.number(kAutomaticBitsKey) > 0};
    } catch (const Error &) {
        return {};
    }
}

bool is_intact_profile(View file) {
    if (file.size <= kIdTensorBytes) {
        return false;
    }
    const View content(file.data, file.size - kIdTensorBytes);
    const auto padding = load<Digest>(file.data + file.size - sizeof(Digest));
    return digest(content) == id_of_profile(file) && padding == Digest();
}

codec::Profile parse_profile(View file, kernels::Device *device) {
    if (!is_intact_profile(file)) {
        fail(KVSEQ_ERR_FORMAT, "it is damaged, or is no kvseq profile");
    }
    const GgufFile gguf(file, "it", KVSEQ_ERR_FORMAT);
    const double version = gguf.number("kvseq.version");
    require_valid(version >= 1 && version <= UINT32_MAX, "a profile has no version");
    require_supported("profile version", static_cast<uint64_t>(version), codec::kNewestProfileVersion);

    codec::Profile profile;
    profile.version = static_cast<uint32_t>(version);
    profile.id = id_of_profile(file);
    profile.key = Digest::parse(gguf.text("kvseq.key")).value_or(Digest());
    profile.model_name = gguf.text("general.name");
    profile.geometry = read_geometry(gguf, "kvseq.geometry");
    profile.draft = read_geometry(gguf, "kvseq.draft_geometry");
    const double n_sinks = gguf.number("kvseq.exact_tokens");
    require_valid(n_sinks >= 0 && n_sinks < 1e6 && !profile.geometry.layers.empty(), "a profile lacks its shape");
    profile.n_sinks = static_cast<uint32_t>(n_sinks);
    profile.fidelity = Reader(gguf.array("kvseq.fidelity", GGUF_TYPE_FLOAT32, sizeof(float))).get<codec::Fidelity>();
    profile.is_private = gguf.number(kPrivateKey) != 0;
    const double automatic_bits = gguf.number(kAutomaticBitsKey);
    require_valid(automatic_bits >= 0 && automatic_bits < 1e6, "a profile's rate is out of range");
    profile.automatic_bits = static_cast<float>(automatic_bits);
    read_stages(gguf, file, "", device, profile);

    codec::Profile window;
    window.geometry = read_geometry(gguf, "kvseq.window_geometry");
    if (!window.geometry.layers.empty()) {
        window.version = profile.version;
        window.id = profile.id;
        window.n_sinks = profile.n_sinks;
        read_stages(gguf, file, kWindowPrefix, device, window);
        profile.window = std::make_shared<const codec::Profile>(std::move(window));
    }
    return profile;
}

ProfilePointer read_profile(const Path &path, const std::shared_ptr<kernels::Device> &device) {
    try {
        const auto file = std::make_shared<const Buffer<uint8_t>>(InputFile(path).read_all());
        auto profile = std::make_shared<codec::Profile>(parse_profile(file->view(), device.get()));
        profile->storage = {file, device};
        return profile;
    } catch (const Error &error) {
        throw Error(KVSEQ_ERR_PROFILE, join("cannot use profile ", path.string(), ": ", error.what()), error.fault());
    }
}

Bytes write_profile(const codec::Profile &profile) {
    ProfileWriter writer;
    gguf_context *metadata = writer.metadata();
    gguf_set_val_str(metadata, "general.type", "kvseq-profile");
    gguf_set_val_str(metadata, "general.name", profile.model_name.c_str());
    gguf_set_val_u32(metadata, "kvseq.version", profile.version);
    gguf_set_val_str(metadata, "kvseq.key", profile.key.hex().c_str());
    writer.add_geometry("kvseq.geometry", profile.geometry);
    writer.add_geometry("kvseq.draft_geometry", profile.draft);
    if (profile.window) {
        writer.add_geometry("kvseq.window_geometry", profile.window->geometry);
    }
    gguf_set_val_u32(metadata, "kvseq.exact_tokens", profile.n_sinks);
    gguf_set_arr_data(metadata, "kvseq.fidelity", GGUF_TYPE_FLOAT32, &profile.fidelity,
                      sizeof profile.fidelity / sizeof(float));
    if (profile.is_private) {
        gguf_set_val_u32(metadata, kPrivateKey, 1);
    }
    if (profile.is_automatic()) {
        gguf_set_val_f32(metadata, kAutomaticBitsKey, profile.automatic_bits);
    }

    writer.add_stages("", profile);
    if (profile.window) {
        writer.add_stages(kWindowPrefix, *profile.window);
    }
    return writer.finish();
}

} // namespace kvseq
