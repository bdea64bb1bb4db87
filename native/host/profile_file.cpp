#include "host/profile_file.h"

#include "host/gguf_file.h"

namespace kvseq::host {
namespace {

using codec::StageModel;

constexpr uint32_t kVersion = 1;
constexpr size_t kAlignment = 32; // GGUF's default

std::string tensor_name(size_t stage, size_t part) { return join("stage.", stage, ".", StageModel::kNames[part]); }

void parse(const GgufFile &gguf, View file, codec::Profile &profile) {
    if (const double version = gguf.number("kvseq.version"); version != kVersion) {
        fail(KVSEQ_ERR_FORMAT, "it is of version ", version, ", and this kvseq reads version ", kVersion);
    }
    profile.id = id_of_profile(file);
    profile.key = Digest::parse(gguf.text("kvseq.key")).value_or(Digest());
    profile.model_name = gguf.text("general.name");
    Reader geometry(gguf.array("kvseq.geometry", GGUF_TYPE_UINT8, 1));
    profile.geometry = codec::Geometry::read(geometry);
    if (Reader draft(gguf.array("kvseq.draft_geometry", GGUF_TYPE_UINT8, 1)); draft.left()) {
        profile.draft = codec::Geometry::read(draft);
    }
    profile.n_exact = static_cast<uint32_t>(std::clamp(gguf.number("kvseq.exact_tokens"), 0.0, 1e6));
    profile.fidelity = Reader(gguf.array("kvseq.fidelity", GGUF_TYPE_FLOAT32, 4)).get<codec::Fidelity>();
    profile.stages.resize(profile.geometry.n_stages());
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        for (size_t part = 0; part < StageModel::n_parts; ++part) {
            if (const auto tensor = gguf.tensor(tensor_name(stage, part))) {
                require_sound(tensor->offset % sizeof(float) == 0, "a tensor is misaligned");
                Reader in(file);
                in.take(tensor->offset);
                profile.stages[stage].parts[part] = in.take(tensor->bytes);
            }
        }
    }
    profile.check();
}

} // namespace

Digest id_of_profile(View file) { return load<Digest>(file.data + file.size - kAlignment); }

bool is_intact_profile(View file) {
    return file.size > kAlignment && digest({file.data, file.size - kAlignment}) == id_of_profile(file) &&
           !load<Digest>(file.data + file.size - sizeof(Digest));
}

std::shared_ptr<const codec::Profile> read_profile(const Path &path) {
    try {
        const auto file = std::make_shared<const Buffer<uint8_t>>(InputFile(path).read_all());
        if (!is_intact_profile(file->view())) {
            fail(KVSEQ_ERR_FORMAT, "it is damaged, or is no kvseq profile");
        }
        auto profile = std::make_shared<codec::Profile>();
        profile->storage.push_back(file);
        parse(GgufFile(file->view(), path, KVSEQ_ERR_FORMAT), file->view(), *profile);
        return profile;
    } catch (const Error &error) {
        fail(error.status() == KVSEQ_ERR_LLAMA ? KVSEQ_ERR_LLAMA : KVSEQ_ERR_PROFILE, "cannot use profile ",
             path.string(), ": ", error.what());
    }
}

Bytes write_profile(const codec::Profile &profile) {
    const Owned<gguf_context, &LlamaApi::gguf_free> gguf(api().gguf_init_empty());
    Writer geometry;
    profile.geometry.write(geometry);
    api().gguf_set_val_str(gguf.get(), "general.type", "kvseq-profile");
    api().gguf_set_val_str(gguf.get(), "general.name", profile.model_name.c_str());
    api().gguf_set_val_u32(gguf.get(), "kvseq.version", kVersion);
    api().gguf_set_val_str(gguf.get(), "kvseq.key", profile.key.hex().c_str());
    api().gguf_set_arr_data(gguf.get(), "kvseq.geometry", GGUF_TYPE_UINT8, geometry.bytes.data(),
                            geometry.bytes.size());
    if (!profile.draft.layers.empty()) {
        Writer draft;
        profile.draft.write(draft);
        api().gguf_set_arr_data(gguf.get(), "kvseq.draft_geometry", GGUF_TYPE_UINT8, draft.bytes.data(),
                                draft.bytes.size());
    }
    api().gguf_set_val_u32(gguf.get(), "kvseq.exact_tokens", profile.n_exact);
    api().gguf_set_arr_data(gguf.get(), "kvseq.fidelity", GGUF_TYPE_FLOAT32, &profile.fidelity,
                            sizeof profile.fidelity / sizeof(float));

    const size_t most_tensors = profile.stages.size() * StageModel::n_parts + 1;
    const Owned<ggml_context, &LlamaApi::ggml_free> tensors(
        api().ggml_init({most_tensors * api().ggml_tensor_overhead(), nullptr, true}));
    const auto declare = [&](const std::string &name, bool is_float, size_t bytes) {
        ggml_tensor *tensor = api().ggml_new_tensor_1d(tensors.get(), is_float ? GGML_TYPE_F32 : GGML_TYPE_I8,
                                                       static_cast<int64_t>(is_float ? bytes / sizeof(float) : bytes));
        api().gguf_add_tensor(gguf.get(), api().ggml_set_name(tensor, name.c_str()));
    };
    std::vector<View> contents;
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        for (size_t part = 0; part < StageModel::n_parts; ++part) {
            if (const View content = profile.stages[stage].parts[part]; content.size) {
                declare(tensor_name(stage, part), StageModel::is_float(part), content.size);
                contents.push_back(content);
            }
        }
    }
    declare("id", false, kAlignment);

    Writer out;
    out.bytes.resize(api().gguf_get_meta_size(gguf.get()));
    api().gguf_get_meta_data(gguf.get(), out.bytes.data());
    for (const View &content : contents) {
        out.raw(content);
        out.bytes.resize(round_up(out.bytes.size(), kAlignment));
    }
    out.put(digest(out.bytes));
    out.put(Digest());
    return std::move(out.bytes);
}

} // namespace kvseq::host
