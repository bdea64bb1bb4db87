#include "support/fake_engine.h"

#include "codec/common/chunk.h"
#include "fixtures/native/check.h"
#include "kernels/gemm.h"

namespace kvseq::test {
namespace {

constexpr uint32_t kFakeLayers = 2;
constexpr uint32_t kFakeHead = 16;
constexpr size_t kFakeTensors = 2 * kFakeLayers;
constexpr uint32_t kFakeRowBytes = kFakeHead * sizeof(uint16_t);

// One step of SplitMix64.
uint64_t mix(uint64_t state, uint64_t input) {
    uint64_t z = state + input + 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

// Values in [-1, 1).
std::vector<uint16_t> row_for(uint64_t hash) {
    std::vector<float> values(kFakeTensors * kFakeHead);
    for (size_t i = 0; i < values.size(); ++i) {
        values[i] = static_cast<float>(mix(hash, i) % 2048) / 1024 - 1;
    }
    std::vector<uint16_t> row(values.size());
    kernels::f32_to_f16(values.data(), row.data(), row.size());
    return row;
}

bool rows_match(const std::vector<uint16_t> &a, const std::vector<uint16_t> &b, float tolerance) {
    std::vector<float> a_values(a.size());
    std::vector<float> b_values(b.size());
    kernels::f16_to_f32(a.data(), a_values.data(), a.size());
    kernels::f16_to_f32(b.data(), b_values.data(), b.size());
    return std::equal(a_values.begin(), a_values.end(), b_values.begin(),
                      [&](float x, float y) { return std::abs(x - y) <= tolerance; });
}

} // namespace

FakeEngine::FakeEngine(Family family, Access access, uint64_t build) : family_(family), access_(access), build_(build) {
    sizes_.n_sequences = 2;
    sizes_.n_ctx = 16384;
    sizes_.n_batch = 512;
    sizes_.n_ubatch = 128;
    sequences_.resize(sizes_.n_sequences);

    if (family != Family::recurrent) {
        format_.attention.emplace().shape.tensors.assign(kFakeTensors, {state::kTypeF16, kFakeRowBytes});
        format_.checkpoint_kind = family == Family::plain ? CheckpointKind::none : CheckpointKind::partial;
    }
    format_.fingerprint = {
        {"logits", {1 + build}}, {"cache", Json::array()}, {"shape", join(static_cast<int>(family))}};
    // So slow that no read times out and every restore is worth it, however slow the machine that runs the tests.
    format_.seconds_per_token = 10;
}

ModelFacts FakeEngine::facts() {
    ModelFacts facts;
    facts.name = "fake";
    facts.n_layers = kFakeLayers;
    facts.head_k = kFakeHead;
    facts.head_v = kFakeHead;
    return facts;
}

FakeEngine::Sequence FakeEngine::compute(const Tokens &tokens, size_t n_tokens) const {
    Sequence computed;
    computed.recurrent.hash = build_;
    for (size_t position = 0; position < n_tokens; ++position) {
        computed.recurrent = {position + 1, mix(computed.recurrent.hash, tokens[position])};
        computed.rows.push_back(row_for(computed.recurrent.hash));
    }
    return computed;
}

bool FakeEngine::holds(SeqId sequence, const Tokens &tokens, float tolerance) const {
    const Sequence expected = compute(tokens, tokens.size());
    const Sequence &actual = at(sequence);
    if (format_.needs_checkpoints() && !tokens.empty() && actual.recurrent.hash != expected.recurrent.hash) {
        return false;
    }
    if (!format_.attention) {
        return length(sequence) == tokens.size();
    }
    return std::equal(actual.rows.begin(), actual.rows.end(), expected.rows.begin(), expected.rows.end(),
                      [&](const Row &a, const Row &b) { return rows_match(a, b, tolerance); });
}

void FakeEngine::evaluate(SeqId sequence, const Tokens &tokens, Range range) {
    CHECK(length(sequence) == range.first);
    Sequence &held = sequences_.at(sequence);
    // Recurrent state goes on from what the sequence holds, so a wrong checkpoint spoils all that follows it.
    if (range.first == 0 || !format_.needs_checkpoints()) {
        held.recurrent.hash = build_;
        for (size_t position = 0; position < range.first; ++position) {
            held.recurrent.hash = mix(held.recurrent.hash, tokens[position]);
        }
    }
    for (size_t position = range.first; position < range.last; ++position) {
        held.recurrent = {position + 1, mix(held.recurrent.hash, tokens[position])};
        if (format_.attention) {
            held.rows.push_back(row_for(held.recurrent.hash));
        }
    }
    n_evaluated_ += range.size();
}

StateFormat FakeEngine::probe(SeqId sequence) {
    truncate(sequence, 0);
    return format_;
}

size_t FakeEngine::length(SeqId sequence) const {
    return family_ == Family::plain ? at(sequence).rows.size() : at(sequence).recurrent.n_tokens;
}

size_t FakeEngine::truncate(SeqId sequence, size_t n_tokens) {
    Sequence &held = sequences_.at(sequence);
    if (format_.needs_checkpoints() && n_tokens < length(sequence)) {
        held = {};
    }
    held.rows.resize(std::min({held.rows.size(), n_tokens, length(sequence)}));
    return length(sequence);
}

Buffer<uint8_t> FakeEngine::read(SeqId sequence, Range range) const {
    if (!format_.attention) {
        return read_checkpoint(sequence);
    }
    if (access_ == Access::whole_sequences) {
        range = {0, length(sequence)};
    }
    state::Layout layout = format_.attention->for_range(sequence, {}, range.first, range.last);
    if (access_ == Access::whole_sequences && format_.needs_checkpoints()) {
        layout.trailer = state::body_of(read_checkpoint(sequence).view()).copy();
    }
    state::Built built = state::build(layout);
    for (size_t position = range.first; position < range.last; ++position) {
        for (size_t tensor = 0; tensor < kFakeTensors; ++tensor) {
            const uint16_t *values = &at(sequence).rows.at(position)[tensor * kFakeHead];
            built.kv.write(built.kv.all_of(tensor), position, 1, values, kFakeRowBytes);
        }
    }
    return std::move(built.bytes);
}

Buffer<uint8_t> FakeEngine::read_checkpoint(SeqId sequence) const {
    Writer out{state::Head::sequence_buffer(sequence).after_tokens};
    out.put(at(sequence).recurrent);
    Buffer<uint8_t> state(out.bytes.size());
    std::copy(out.bytes.begin(), out.bytes.end(), state.data());
    return state;
}

WritePlan FakeEngine::plan_writes(Range missing) const {
    return access_ == Access::ranges ? WritePlan::by_segment(missing)
                                     : WritePlan::whole_sequence(format_, missing.last);
}

size_t FakeEngine::tokens_in_others(SeqId sequence) const {
    size_t sum = 0;
    for (const Sequence &held : sequences_) {
        sum += held.rows.size();
    }
    return sum - at(sequence).rows.size();
}

WriteResult FakeEngine::write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t n_held) {
    Sequence &held = sequences_.at(sequence);
    if (!part.has_attention()) {
        held.recurrent = Reader(state::body_of(part.checkpoint.view())).get<RecurrentState>();
        return {WriteResult::Status::done, tokens.size()};
    }

    const state::Kv &kv = part.attention.kv;
    size_t last = kv.end();
    if (access_ == Access::whole_sequences) {
        held = {};
    } else {
        CHECK(held.rows.size() == n_held);
        last = std::min(last, round_up(n_held + 1, codec::kChunkTokens));
    }
    if (tokens_in_others(sequence) + last > capacity_) {
        return {WriteResult::Status::full, held.rows.size()};
    }
    for (size_t position = held.rows.size(); position < last; ++position) {
        Row &row = held.rows.emplace_back(kFakeTensors * kFakeHead);
        for (size_t tensor = 0; tensor < kFakeTensors; ++tensor) {
            kv.read(kv.all_of(tensor), position, 1, &row[tensor * kFakeHead], kFakeRowBytes);
        }
    }
    if (part.has_checkpoint) {
        held.recurrent = Reader(state::parse(part.attention.bytes.view()).layout.trailer).get<RecurrentState>();
    }
    return {last == kv.end() ? WriteResult::Status::done : WriteResult::Status::more, last};
}

} // namespace kvseq::test
