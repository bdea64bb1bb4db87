#include "codec/container.h"

#include "codec/checkpoint.h"
#include "codec/lossless/exact_chunks.h"
#include "entropy/token_trie.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

namespace kvseq::codec {

// ---- The format and the decoder. docs/format.md fixes them, under "A .kvsq file". ----

namespace {

constexpr uint32_t kContainerMagic = 0x5153564b; // "KVSQ"
// Version 2 adds llama.cpp's older dialects to a layout, and only a file that has one is written as version 2.
constexpr uint32_t kFirstContainerVersion = 1;
constexpr uint32_t kLastContainerVersion = 2;
// A few bytes can code very many tokens, so the format limits their number at `replay`.
constexpr size_t kMaxReplayTokens = size_t{1} << 22;

// What comes before the body.
struct Preamble {
    uint32_t magic;
    uint32_t version;
    uint64_t body_bytes;
    uint64_t body_checksum;
};
static_assert(sizeof(Preamble) == 24, "the preamble is stored as it lies in memory");

View verified_body(View file) {
    if (file.size == 0) {
        fail(KVSEQ_ERR_FORMAT, "the input is empty");
    }
    if (std::memcmp(file.data, &kContainerMagic, std::min(file.size, sizeof kContainerMagic)) != 0) {
        fail(KVSEQ_ERR_FORMAT, "not a .kvsq file");
    }
    if (file.size < sizeof(Preamble)) {
        fail(KVSEQ_ERR_FORMAT, "the .kvsq file is truncated within its header");
    }
    Reader in(file);
    const auto preamble = in.get<Preamble>();
    if (preamble.version < kFirstContainerVersion || preamble.version > kLastContainerVersion) {
        fail(KVSEQ_ERR_FORMAT, "a .kvsq file of version ", preamble.version,
             ", or a damaged one; this kvseq reads versions up to ", kLastContainerVersion);
    }

    // If the checksum matches but the size does not, then it is the size that is damaged, and nothing is missing.
    const View body = in.rest();
    const bool checksum_matches = checksum(body) == preamble.body_checksum;
    if (!checksum_matches && body.size < preamble.body_bytes) {
        fail(KVSEQ_ERR_FORMAT, "the .kvsq file is truncated: ", preamble.body_bytes - body.size, " bytes are missing");
    }
    if (!checksum_matches || body.size != preamble.body_bytes) {
        fail(KVSEQ_ERR_FORMAT, "the .kvsq file is damaged: it fails its checksum");
    }
    return body;
}

uint32_t version_of(View file) { return load<Preamble>(file.data).version; }

uint32_t version_for(const state::Layout &layout) {
    return layout.dialect == state::Dialect::version_4 ? kFirstContainerVersion : kLastContainerVersion;
}

std::vector<ChunkView> read_chunk_blocks(Reader &in, uint32_t n_tokens) {
    std::vector<ChunkView> chunks;
    for (uint32_t begin = 0; begin < n_tokens; begin += kChunkTokens) {
        ChunkView &chunk = chunks.emplace_back();
        chunk.begin = begin;
        chunk.count = std::min(kChunkTokens, n_tokens - begin);
        chunk.used = chunk.count;
        chunk.payload = in.block();
    }
    return chunks;
}

// Reads the fields that an opaque state lacks, to the end of the file.
void read_attention_fields(Reader &in, Container &container) {
    const bool is_replay = container.level == Level::replay;
    state::Layout &layout = container.layout;
    layout = state::Layout::read(in);
    layout.head.tokens = is_replay ? entropy::decode_tokens(in.block(), kMaxReplayTokens) : read_tokens(in);
    const Tokens stand_ins = read_tokens(in);
    container.tokens = stand_ins.empty() ? layout.head.tokens : stand_ins;
    if (!is_replay) {
        container.chunks = read_chunk_blocks(in, layout.n_tokens);
    }
    require_valid(in.left() == 0 && layout.n_tokens * layout.shape.token_bytes() <= container.raw_bytes,
                  "a .kvsq file's sizes disagree");
}

bool has_only_lossless_chunks(const Container &container) {
    const std::vector<ChunkView> &chunks = container.chunks;
    const auto is_lossless_chunk = [](const ChunkView &chunk) { return is_lossless(chunk.payload); };
    return !chunks.empty() && std::all_of(chunks.begin(), chunks.end(), is_lossless_chunk);
}

} // namespace

Container Container::read(View file) {
    Reader in(verified_body(file));
    Container container;
    container.forward = in.block();
    container.level = static_cast<Level>(in.varint(static_cast<uint64_t>(Level::kl)));
    const auto form = static_cast<state::Form>(in.varint(static_cast<uint64_t>(state::Form::context_file)));
    container.weights = in.get<Digest>();
    container.raw_bytes = in.varint(state::kMaxStateBytes);
    container.checkpoint = in.block();
    if (in.left() > 0) {
        read_attention_fields(in, container);
    }
    container.layout.head.form = form;
    require_valid(version_of(file) == version_for(container.layout), "a .kvsq file's version does not suit its layout");
    return container;
}

Buffer<uint8_t> unpack(const Container &container, const ProfileSource &profiles, const state::Converter *converter,
                       Pool &pool, const SideInformation *side_information, const ReleaseInput &release,
                       const Allocator &allocate) {
    Buffer<uint8_t> checkpoint = decode_checkpoint(container.checkpoint, container.tokens, profiles, converter, pool);
    if (container.is_opaque()) {
        require_valid(checkpoint.size() == container.raw_bytes, "a .kvsq file's sizes disagree");
        return checkpoint;
    }

    state::Layout layout = container.layout;
    layout.trailer = checkpoint.view().copy();
    state::Built built = state::build(layout, allocate);
    built.kv.converter = converter;
    if (has_only_lossless_chunks(container)) {
        read_exact_chunks(Chain(container.chunks), built.kv, pool, release);
    } else {
        decode(container.chunks, container.tokens, built.kv, profiles, pool, side_information);
    }
    require_valid(built.bytes.size() == container.raw_bytes, "a .kvsq file's sizes disagree");
    return std::move(built.bytes);
}

// ---- The encoder. It is free to choose the stand-ins, and how each chunk is coded. ----

namespace {

// Starts a file, with room for the preamble that finish_file() fills in.
Writer start_file(View forward) {
    Writer out;
    out.bytes.resize(sizeof(Preamble));
    out.block(forward);
    return out;
}

Bytes finish_file(Writer out, uint32_t version) {
    const View body(out.bytes.data() + sizeof(Preamble), out.bytes.size() - sizeof(Preamble));
    put(out.bytes.data(), Preamble{kContainerMagic, version, body.size, checksum(body)});
    return std::move(out.bytes);
}

// Gives the part of the first layer that depends on the token alone, in most models. That is its V. An MLA cache has no
// V, but RoPE turns only the end of its K.
state::Columns position_free_columns(const state::Kv &kv) {
    if (kv.shape.has_values()) {
        return kv.all_of(kv.shape.n_layers());
    }
    state::Columns first_half = kv.all_of(0);
    first_half.size /= 2;
    return first_half;
}

// A state buffer has no tokens, but prediction only needs to know which are equal. Equal rows stand for equal tokens.
Tokens make_stand_in_tokens(const state::Kv &kv) {
    const state::Columns columns = position_free_columns(kv);
    std::unordered_map<uint64_t, int32_t> id_by_checksum;
    Tokens tokens(kv.n_tokens);
    Bytes row(columns.size);
    for (size_t position = 0; position < tokens.size(); ++position) {
        kv.read(columns, position, 1, row.data(), row.size());
        const auto next_id = static_cast<int32_t>(id_by_checksum.size());
        tokens[position] = id_by_checksum.try_emplace(checksum(row), next_id).first->second;
    }
    return tokens;
}

std::vector<EncodedChunk> encode_all_segments(const state::Kv &kv, const Tokens &tokens,
                                              const EncodeParams &encode_params, Pool &pool) {
    std::vector<EncodedChunk> chunks;
    for (uint32_t begin = 0; begin < kv.n_tokens; begin += kSegmentTokens) {
        for (EncodedChunk &chunk : encode(kv, tokens, /*earlier=*/{}, begin, kv.n_tokens, encode_params, pool)) {
            chunks.push_back(std::move(chunk));
        }
    }
    return chunks;
}

// A lossy level may have fallen back on lossless coding throughout, and the file then says so.
Level level_achieved(Level requested, const std::vector<EncodedChunk> &chunks, View checkpoint) {
    const auto is_lossless_chunk = [](const EncodedChunk &chunk) { return is_lossless(chunk.payload); };
    const bool is_exact = requested != Level::replay && is_lossless_checkpoint(checkpoint) &&
                          std::all_of(chunks.begin(), chunks.end(), is_lossless_chunk);
    return is_exact ? Level::lossless : requested;
}

// Frees each payload once it is written, so that no more than one is held twice.
void write_chunk_blocks(Writer &out, std::vector<EncodedChunk> chunks) {
    size_t max_bytes = out.bytes.size();
    for (const EncodedChunk &chunk : chunks) {
        max_bytes += kMaxVarintBytes + chunk.payload.size();
    }
    out.bytes.reserve(max_bytes);
    for (EncodedChunk &chunk : chunks) {
        out.block(chunk.payload);
        chunk.payload = Bytes();
    }
}

} // namespace

Bytes pack(View state, const state::Parsed &parsed, const Digest &weights, EncodeParams encode_params, Pool &pool,
           const ReleaseInput &release) {
    const Tokens &own_tokens = parsed.layout.head.tokens;
    const bool is_replay = encode_params.level == Level::replay;
    if (is_replay && own_tokens.size() > kMaxReplayTokens) {
        fail(KVSEQ_ERR_FORMAT, "the state has ", own_tokens.size(), " tokens, and replay holds at most ",
             kMaxReplayTokens);
    }
    encode_params.ends = {0, parsed.layout.n_tokens};
    const bool is_lossy = parsed.kv && encode_params.is_lossy(*parsed.kv);
    const bool needs_stand_ins = is_lossy && own_tokens.size() < parsed.kv->n_tokens;
    const Tokens stand_ins = needs_stand_ins ? make_stand_in_tokens(*parsed.kv) : Tokens();
    const Tokens &tokens = needs_stand_ins ? stand_ins : own_tokens;

    // Lossy chunks are coded now, since the header's level depends on them. Lossless ones are coded as they are
    // written.
    std::vector<EncodedChunk> chunks;
    if (is_lossy) {
        chunks = encode_all_segments(*parsed.kv, tokens, encode_params, pool);
    }
    const View not_in_chunks = parsed.kv ? View(parsed.layout.trailer) : state;
    const state::Parsed window = state::parse_window(state, parsed);
    const Bytes checkpoint = encode_checkpoint(not_in_chunks, window, tokens, encode_params, /*earlier=*/{}, pool);
    const Level level = level_achieved(encode_params.level, chunks, checkpoint);

    Writer out = start_file(/*forward=*/{});
    out.put(level);
    out.put(parsed.layout.head.form);
    out.put(weights);
    out.varint(state.size);
    out.block(checkpoint);
    if (!parsed.kv) {
        return finish_file(std::move(out), kFirstContainerVersion);
    }

    parsed.layout.write(out);
    if (is_replay) {
        out.block(entropy::encode_tokens(own_tokens));
    } else {
        write_tokens(out, own_tokens);
    }
    write_tokens(out, level == Level::lossless ? Tokens() : stand_ins);
    if (is_lossy) {
        write_chunk_blocks(out, std::move(chunks));
    } else if (!is_replay) {
        write_exact_chunks(out, *parsed.kv, pool, release);
    }
    return finish_file(std::move(out), version_for(parsed.layout));
}

Bytes with_forward(View file, View forward) {
    Reader in(verified_body(file));
    in.block(); // the old `forward`
    Writer out = start_file(forward);
    out.raw(in.rest());
    return finish_file(std::move(out), version_of(file));
}

} // namespace kvseq::codec
