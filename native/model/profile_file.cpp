#include "model/profile_file.h"

#include "model/gguf_file.h"

namespace kvseq {
namespace {

using codec::StageModel;

constexpr uint32_t kVersion = 1;
constexpr size_t kAlignment = 32; // GGUF's default

constexpr const char *kWindow = "window.";

std::string tensor_name(const char *prefix, size_t stage, size_t part) {
    return join(prefix, "stage.", stage, ".", StageModel::kNames[part]);
}

// No layers, if the key is absent.
codec::Geometry geometry_at(const GgufFile &gguf, const char *key) {
    Reader in(gguf.array(key, GGUF_TYPE_UINT8, 1));
    return in.left() ? codec::Geometry::read(in) : codec::Geometry();
}

void find_stages(const GgufFile &gguf, View file, const char *prefix, kernels::Device *device,
                 codec::Profile &profile) {
    profile.stages.resize(profile.geometry.n_stages(), {{}, device});
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        for (size_t part = 0; part < StageModel::n_parts; ++part) {
            if (const auto tensor = gguf.tensor(tensor_name(prefix, stage, part))) {
                require_sound(tensor->offset % sizeof(float) == 0, "a tensor is misaligned");
                Reader in(file);
                in.take(tensor->offset);
                profile.stages[stage].parts[part] = in.take(tensor->bytes);
            }
        }
        require_sound(profile.stages[stage].parts[StageModel::mean].size, "a profile lacks a stage");
    }
    profile.check();
}

} // namespace

Digest id_of_profile(View file) { return load<Digest>(file.data + file.size - kAlignment); }

bool is_intact_profile(View file) {
    return file.size > kAlignment && digest({file.data, file.size - kAlignment}) == id_of_profile(file) &&
           !load<Digest>(file.data + file.size - sizeof(Digest));
}

codec::Profile parse_profile(View file, kernels::Device *device) {
    if (!is_intact_profile(file)) {
        fail(KVSEQ_ERR_FORMAT, "it is damaged, or is no kvseq profile");
    }
    const GgufFile gguf(file, "it", KVSEQ_ERR_FORMAT);
    const double version = gguf.number("kvseq.version");
    require_sound(version >= 1 && version <= UINT32_MAX, "a profile has no version");
    require_supported("profile version", static_cast<uint64_t>(version), kVersion);
    codec::Profile profile, window;
    profile.id = window.id = id_of_profile(file);
    profile.key = Digest::parse(gguf.text("kvseq.key")).value_or(Digest());
    profile.model_name = gguf.text("general.name");
    profile.geometry = geometry_at(gguf, "kvseq.geometry");
    profile.draft = geometry_at(gguf, "kvseq.draft_geometry");
    window.geometry = geometry_at(gguf, "kvseq.window_geometry");
    const double n_sinks = gguf.number("kvseq.exact_tokens");
    require_sound(n_sinks >= 0 && n_sinks < 1e6 && !profile.geometry.layers.empty(), "a profile lacks its shape");
    profile.n_sinks = window.n_sinks = static_cast<uint32_t>(n_sinks);
    profile.fidelity = Reader(gguf.array("kvseq.fidelity", GGUF_TYPE_FLOAT32, 4)).get<codec::Fidelity>();
    find_stages(gguf, file, "", device, profile);
    if (!window.geometry.layers.empty()) {
        find_stages(gguf, file, kWindow, device, window);
        profile.window = std::make_shared<const codec::Profile>(std::move(window));
    }
    return profile;
}

std::shared_ptr<const codec::Profile> read_profile(const Path &path, const std::shared_ptr<kernels::Device> &device) {
    try {
        const auto file = std::make_shared<const Buffer<uint8_t>>(InputFile(path).read_all());
        auto profile = std::make_shared<codec::Profile>(parse_profile(file->view(), device.get()));
        profile->storage = {file, device};
        return profile;
    } catch (const Error &error) {
        throw Error(error.status() == KVSEQ_ERR_LLAMA ? KVSEQ_ERR_LLAMA : KVSEQ_ERR_PROFILE,
                    join("cannot use profile ", path.string(), ": ", error.what()), error.fault());
    }
}

Bytes write_profile(const codec::Profile &profile) {
    const Owned<gguf_context, &LlamaApi::gguf_free> gguf(libllama().gguf_init_empty());
    const codec::Profile none, &window = profile.window ? *profile.window : none;
    libllama().gguf_set_val_str(gguf.get(), "general.type", "kvseq-profile");
    libllama().gguf_set_val_str(gguf.get(), "general.name", profile.model_name.c_str());
    libllama().gguf_set_val_u32(gguf.get(), "kvseq.version", kVersion);
    libllama().gguf_set_val_str(gguf.get(), "kvseq.key", profile.key.hex().c_str());
    for (const auto &[key, geometry] : {std::pair{"kvseq.geometry", &profile.geometry},
                                        {"kvseq.draft_geometry", &profile.draft},
                                        {"kvseq.window_geometry", &window.geometry}}) {
        if (!geometry->layers.empty()) {
            Writer out;
            geometry->write(out);
            libllama().gguf_set_arr_data(gguf.get(), key, GGUF_TYPE_UINT8, out.bytes.data(), out.bytes.size());
        }
    }
    libllama().gguf_set_val_u32(gguf.get(), "kvseq.exact_tokens", profile.n_sinks);
    libllama().gguf_set_arr_data(gguf.get(), "kvseq.fidelity", GGUF_TYPE_FLOAT32, &profile.fidelity,
                                 sizeof profile.fidelity / sizeof(float));

    const size_t most_tensors = (profile.stages.size() + window.stages.size()) * StageModel::n_parts + 1;
    const Owned<ggml_context, &LlamaApi::ggml_free> tensors(
        libllama().ggml_init({most_tensors * libllama().ggml_tensor_overhead(), nullptr, true}));
    const auto declare = [&](const std::string &name, bool is_float, size_t bytes) {
        ggml_tensor *tensor =
            libllama().ggml_new_tensor_1d(tensors.get(), is_float ? GGML_TYPE_F32 : GGML_TYPE_I8,
                                          static_cast<int64_t>(is_float ? bytes / sizeof(float) : bytes));
        libllama().gguf_add_tensor(gguf.get(), libllama().ggml_set_name(tensor, name.c_str()));
    };
    std::vector<View> contents;
    for (const auto &[prefix, maps] : {std::pair{"", &profile}, {kWindow, &window}}) {
        for (size_t stage = 0; stage < maps->stages.size(); ++stage) {
            for (size_t part = 0; part < StageModel::n_parts; ++part) {
                if (const View content = maps->stages[stage].parts[part]; content.size) {
                    declare(tensor_name(prefix, stage, part), StageModel::is_float(part), content.size);
                    contents.push_back(content);
                }
            }
        }
    }
    declare("id", false, kAlignment);

    Writer out;
    out.bytes.resize(libllama().gguf_get_meta_size(gguf.get()));
    libllama().gguf_get_meta_data(gguf.get(), out.bytes.data());
    for (const View &content : contents) {
        out.raw(content);
        out.bytes.resize(round_up(out.bytes.size(), kAlignment));
    }
    out.put(digest(out.bytes));
    out.put(Digest());
    return std::move(out.bytes);
}

} // namespace kvseq
