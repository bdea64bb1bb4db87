// Chunks in each of their wrappings, which the first byte picks: a .kvsq file, a store's record, and a manifest.
#include "fuzz.h"
#include "store/manifest.h"

namespace kvseq::test {
namespace {

enum Wrapping : uint8_t { file, record, manifest, n_wrappings };
constexpr uint32_t kTokens = 40;
constexpr uint64_t kMostRawBytes = 1 << 20; // larger ones are only slower

const Synthetic &source() {
    static const Synthetic made(kTokens, false, 2, 1);
    return made;
}

// The base of every delta is the source itself.
const codec::EncodeParams &calibrated() {
    static const codec::EncodeParams encode_params = [] {
        codec::EncodeParams made = source().encode_params(Level::high, true);
        Pool pool(1);
        const auto chunks = std::make_shared<const std::vector<codec::EncodedChunk>>(
            codec::encode(source().built.kv, source().tokens(), {}, 0, kTokens, made, pool));
        made.base = std::make_shared<const codec::DeltaReference>(
            codec::DeltaReference{source().tokens(), views_of(*chunks), chunks});
        return made;
    }();
    return encode_params;
}

void consume_file(Bytes bytes, Pool &pool) {
    Reader in(bytes);
    in.take(24);
    const View body = in.rest();
    put(&bytes[8], std::array<uint64_t, 2>{body.size, checksum(body)});
    const codec::Container container = codec::Container::read(bytes);
    if (container.raw_bytes <= kMostRawBytes) {
        codec::unpack(container, [](const Digest &) { return calibrated().profile; }, nullptr, pool);
    }
}

void consume_record(Bytes bytes) {
    Reader in(bytes);
    in.take(8);
    const auto size = in.get<uint32_t>();
    in.take(8);
    const View header = in.take(size);
    require_sound(size >= 8, "no room for a checksum");
    put(&bytes[20 + size - 8], checksum(in.rest()));
    put(&bytes[12], checksum(header));
    const store::Record parsed = store::parse_record(bytes, {});
    const auto count = static_cast<uint32_t>(parsed.header.tokens.size());
    codec::ChunkView piece{parsed.header.begin, count, count, parsed.payload,
                           parsed.header.base ? calibrated().base : nullptr};
    source().decode({piece}, calibrated(), 1);
    piece.used = count / 2;
    codec::shorten(piece);
}

Bytes wrapped(Wrapping wrapping, const std::vector<View> &parts) {
    Writer out;
    out.put(wrapping);
    for (const View &part : parts) {
        out.raw(part);
    }
    return std::move(out.bytes);
}

} // namespace

std::vector<Bytes> seeds() {
    Pool pool(1);
    std::vector<Bytes> all;
    for (codec::EncodeParams encode_params :
         {source().encode_params(Level::lossless, false), source().encode_params(Level::compact, false),
          source().encode_params(Level::high, true), source().encode_params(Level::replay, false), calibrated()}) {
        store::Record chunk;
        chunk.header.tokens = source().tokens();
        chunk.header.base.bytes[0] = encode_params.base != nullptr;
        chunk.payload =
            codec::encode(source().built.kv, source().tokens(), {}, 0, kTokens, encode_params, pool)[0].payload;
        all.push_back(wrapped(record, {chunk.framing(), chunk.payload}));
        encode_params.base = nullptr;
        encode_params.window_geometry = [](const state::Shape &) { return source().geometry; };
        const Bytes state = source().with_window(8);
        all.push_back(wrapped(file, {codec::pack(state, state::parse(state), {}, encode_params, pool)}));
    }
    all.push_back(
        wrapped(manifest, {store::Manifest{"{}", {1, 2}, {{{}, {}, {}, store::Kind::chunk, 0, 18}}}.write()}));
    return all;
}

void consume(View input) {
    Pool pool(1);
    Reader in(input);
    const int wrapping = in.get<uint8_t>() % n_wrappings;
    Bytes bytes = in.rest().copy();
    if (wrapping == manifest) {
        Reader body(bytes);
        body.take(16);
        put(&bytes[8], checksum(body.rest()));
        store::Manifest::read(bytes);
    } else {
        wrapping == file ? consume_file(std::move(bytes), pool) : consume_record(std::move(bytes));
    }
}

} // namespace kvseq::test
