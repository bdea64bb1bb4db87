#include "llama/context_engine.h"

namespace kvseq {

size_t Memory::length(int32_t sequence) const {
    return libllama().llama_memory_seq_pos_max(libllama().llama_get_memory(context), sequence) + 1;
}

bool Memory::is_whole(int32_t sequence) const {
    return probe.rest != CheckpointKind::none ||
           libllama().llama_memory_seq_pos_min(libllama().llama_get_memory(context), sequence) == 0;
}

size_t Memory::keep(int32_t sequence, size_t count) {
    llama_memory_t memory = libllama().llama_get_memory(context);
    const llama_model *model = libllama().llama_get_model(context);
    const size_t held = length(sequence);
    const auto end = static_cast<llama_pos>(std::min(count, held));
    bool sound = end > 0;
    if (count < held && probe.rest != CheckpointKind::none) {
        const int32_t window = libllama().llama_model_n_swa(model);
        sound &= !libllama().llama_model_is_recurrent(model) && !libllama().llama_model_is_hybrid(model) &&
                 libllama().llama_memory_seq_pos_min(memory, sequence) <= std::max(window ? end - window + 1 : 0, 0) &&
                 count >= floors_[sequence];
    }
    if (sound && libllama().llama_memory_seq_rm(memory, sequence, end, -1)) {
        return end;
    }
    libllama().llama_memory_seq_rm(memory, sequence, -1, -1);
    floors_.erase(sequence);
    return 0;
}

Buffer<uint8_t> Memory::copy(int32_t sequence, size_t first, size_t last) const {
    return probe.is_ranged ? copy_range(context, sequence, first, last) : copy_state(context, sequence);
}

Buffer<uint8_t> Memory::copy_rest(int32_t sequence) const {
    return copy_state(context, sequence,
                      probe.rest == CheckpointKind::partial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0);
}

Buffer<uint8_t> adapt_rest(const StateFormat &probe, Buffer<uint8_t> stored, int32_t sequence, const Tokens &tokens) {
    if (!probe.window) {
        return stored;
    }
    const state::Parsed parsed = state::parse(stored.view(), probe.window->shape.has_values());
    if (!parsed.kv || parsed.kv->shape != probe.window->shape || parsed.kv->end() != tokens.size()) {
        fail(KVSEQ_ERR_FORMAT, "a checkpoint's window is not where it should be");
    }
    state::Layout layout = probe.window->for_range(sequence, tokens, parsed.kv->begin, parsed.kv->end());
    layout.trailer = parsed.layout.trailer;
    state::Built built = state::build(layout);
    built.kv.copy_from(*parsed.kv, layout.begin, tokens.size());
    return std::move(built.bytes);
}

bool Memory::append(int32_t sequence, const Tokens &tokens, const state::Kv &kv, size_t first, size_t last) const {
    const state::Built range = state::build(probe.layout->for_range(sequence, tokens, first, last));
    range.kv.copy_from(kv, first, last);
    return libllama().llama_state_seq_append_range(context, range.bytes.data(), range.bytes.size(), sequence) ==
           range.bytes.size();
}

bool Memory::set_rest(int32_t sequence, View rest) const {
    return libllama().llama_state_seq_set_data_ext(context, rest.data, rest.size, sequence,
                                                   LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) == rest.size;
}

bool Memory::replace(int32_t sequence, View state) {
    const bool taken = set_state(context, sequence, state);
    floors_[sequence] = probe.rest == CheckpointKind::whole ? length(sequence) : 0;
    return taken;
}

} // namespace kvseq
