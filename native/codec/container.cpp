#include "codec/container.h"

#include "codec/checkpoint.h"
#include "codec/lossless/exact_chunks.h"
#include "entropy/token_trie.h"

#include <unordered_map>

namespace kvseq::codec {
namespace {

constexpr uint32_t kMagic = 0x5153564b; // "KVSQ"
constexpr uint32_t kVersion = 1;
constexpr size_t kMostReplayed = size_t{1} << 22;
constexpr size_t kPreambleBytes = 24; // magic, version, the body's size and its checksum

View checked_body(View file) {
    if (file.size == 0) {
        fail(KVSEQ_ERR_FORMAT, "the input is empty");
    }
    if (std::memcmp(file.data, &kMagic, std::min(file.size, sizeof kMagic)) != 0) {
        fail(KVSEQ_ERR_FORMAT, "not a .kvsq file");
    }
    if (file.size < kPreambleBytes) {
        fail(KVSEQ_ERR_FORMAT, "the .kvsq file is truncated within its header");
    }
    Reader in(file);
    in.take(sizeof kMagic);
    if (const auto version = in.get<uint32_t>(); version != kVersion) {
        fail(KVSEQ_ERR_FORMAT, "a .kvsq file of version ", version, ", or a damaged one; this kvseq reads version ",
             kVersion);
    }
    const auto size = in.get<uint64_t>(), sum = in.get<uint64_t>();
    const View body = in.rest();
    if (sum != checksum(body) && body.size < size) {
        fail(KVSEQ_ERR_FORMAT, "the .kvsq file is truncated: ", size - body.size, " bytes are missing");
    }
    if (sum != checksum(body) || body.size != size) {
        fail(KVSEQ_ERR_FORMAT, "the .kvsq file is damaged: it fails its checksum");
    }
    return body;
}

Bytes sealed(Bytes file) {
    const View body(&file[kPreambleBytes], file.size() - kPreambleBytes);
    put(file.data(), kMagic);
    put(&file[4], kVersion);
    put(&file[8], uint64_t{body.size});
    put(&file[16], checksum(body));
    return file;
}

// A state buffer has no tokens. But the first layer's V depends on the token alone, in most models, so
// equal rows there stand for equal tokens.
Tokens stand_in_tokens(const state::Kv &kv) {
    const state::Columns columns = kv.shape.has_values() ? kv.all_of(kv.shape.n_layers())
                                                         : state::Columns{0, 0, kv.shape.tensors[0].row_bytes / 2};
    std::unordered_map<uint64_t, int32_t> known;
    Tokens tokens(kv.n_tokens);
    Bytes row(columns.size);
    for (size_t t = 0; t < tokens.size(); ++t) {
        kv.read(columns, t, 1, row.data(), 0);
        tokens[t] = known.try_emplace(checksum(row), static_cast<int32_t>(known.size())).first->second;
    }
    return tokens;
}

void write_chunks(Writer &out, std::vector<EncodedChunk> chunks) {
    size_t most = out.bytes.size();
    for (const EncodedChunk &coded : chunks) {
        most += kMostVarintBytes + coded.payload.size();
    }
    out.bytes.reserve(most);
    for (EncodedChunk &coded : chunks) {
        out.block(std::exchange(coded.payload, {}));
    }
}

} // namespace

Container Container::read(View file) {
    Reader in(checked_body(file));
    Container container;
    container.forward = in.block();
    container.level = static_cast<Level>(in.varint(static_cast<uint64_t>(Level::kl)));
    const auto form = static_cast<state::Form>(in.varint(static_cast<uint64_t>(state::Form::context_file)));
    container.weights = in.get<Digest>();
    container.raw_bytes = in.varint(state::kMostStateBytes);
    container.rest = in.block();
    if (in.left()) {
        container.layout = state::Layout::read(in);
        const bool replay = container.level == Level::replay;
        container.layout.head.tokens = replay ? entropy::decode_tokens(in.block(), kMostReplayed) : read_tokens(in);
        container.tokens = read_tokens(in);
        if (container.tokens.empty()) {
            container.tokens = container.layout.head.tokens;
        }
        const uint32_t n_tokens = container.layout.n_tokens;
        for (uint32_t begin = 0; !replay && begin < n_tokens; begin += kChunkTokens) {
            const uint32_t count = std::min(kChunkTokens, n_tokens - begin);
            container.chunks.push_back({begin, count, count, in.block()});
        }
        require_sound(in.left() == 0 && n_tokens * container.layout.shape.token_bytes() <= container.raw_bytes,
                      "a .kvsq file's sizes disagree");
    }
    container.layout.head.form = form;
    return container;
}

Bytes pack(View state, const state::Parsed &parsed, const Digest &weights, EncodeParams encode_params, Pool &pool,
           const ReleaseInput &release) {
    encode_params.ends = {0, parsed.layout.n_tokens};
    const Tokens &own = parsed.layout.head.tokens;
    const bool is_lossy = parsed.kv && encode_params.is_lossy(*parsed.kv);
    const bool lacks_tokens = is_lossy && own.size() < parsed.kv->n_tokens;
    const Tokens stand_ins = lacks_tokens ? stand_in_tokens(*parsed.kv) : Tokens();
    std::vector<EncodedChunk> chunks;
    const bool replay = encode_params.level == Level::replay;
    if (replay && own.size() > kMostReplayed) {
        fail(KVSEQ_ERR_FORMAT, "the state has ", own.size(), " tokens, and replay holds at most ", kMostReplayed);
    }
    bool lossless = !replay;
    for (uint32_t begin = 0; is_lossy && begin < parsed.kv->n_tokens; begin += kSegmentTokens) {
        for (EncodedChunk &coded :
             encode(*parsed.kv, lacks_tokens ? stand_ins : own, {}, begin, parsed.kv->n_tokens, encode_params, pool)) {
            lossless &= is_lossless(coded.payload);
            chunks.push_back(std::move(coded));
        }
    }

    const Bytes rest = encode_checkpoint(parsed.kv ? parsed.layout.trailer : state, state::parse_window(state, parsed),
                                         lacks_tokens ? stand_ins : own, encode_params, {}, pool);
    lossless &= is_lossless_checkpoint(rest);

    Writer out;
    out.bytes.resize(kPreambleBytes);
    out.block({});
    out.put(lossless ? Level::lossless : encode_params.level);
    out.put(parsed.layout.head.form);
    out.put(weights);
    out.varint(state.size);
    out.block(rest);
    if (parsed.kv) {
        parsed.layout.write(out);
        replay ? out.block(entropy::encode_tokens(own)) : write_tokens(out, own);
        write_tokens(out, lossless ? Tokens() : stand_ins);
        if (is_lossy) {
            write_chunks(out, std::move(chunks));
        } else if (!replay) {
            write_exact_chunks(out, *parsed.kv, pool, release);
        }
    }
    return sealed(std::move(out.bytes));
}

Bytes with_forward(View file, View forward) {
    Reader in(checked_body(file));
    in.block();
    Writer out;
    out.bytes.resize(kPreambleBytes);
    out.block(forward);
    out.raw(in.rest());
    return sealed(std::move(out.bytes));
}

Buffer<uint8_t> unpack(const Container &container, const ProfileSource &profiles, const state::Converter *converter,
                       Pool &pool, const SideInformation *side_information, const ReleaseInput &release) {
    Buffer<uint8_t> bytes = decode_checkpoint(container.rest, container.tokens, profiles, converter, pool);
    if (!container.is_opaque()) {
        state::Layout layout = container.layout;
        layout.trailer = bytes.view().copy();
        state::Built built = state::build(layout);
        built.kv.converter = converter;
        const std::vector<ChunkView> &pieces = container.chunks;
        const auto is_exact = [](const ChunkView &piece) { return is_lossless(piece.payload); };
        if (!pieces.empty() && std::all_of(pieces.begin(), pieces.end(), is_exact)) {
            read_exact_chunks(Chain(pieces), built.kv, pool, release);
        } else {
            decode(pieces, container.tokens, built.kv, profiles, pool, side_information);
        }
        bytes = std::move(built.bytes);
    }
    require_sound(bytes.size() == container.raw_bytes, "a .kvsq file's sizes disagree");
    return bytes;
}

} // namespace kvseq::codec
