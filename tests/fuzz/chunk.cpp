// Fuzzes the readers of chunks. An input's first byte picks what the rest is: a .kvsq file, a store's record, or a
// shared store's manifest.
#include "fuzz.h"
#include "store/manifest.h"

namespace kvseq::test {
namespace {

enum class Wrapping : uint8_t { file, record, manifest };
constexpr int kWrappings = 3;

constexpr uint32_t kTokens = 40;
constexpr uint64_t kMaxRawBytes = 1 << 20; // larger states are only slower
constexpr bool kCalibrated = true;
constexpr bool kUncalibrated = false;

// All three formats start with this many bytes of magic and version. docs/format.md has their layouts.
constexpr size_t kMagicBytes = 8;
constexpr size_t kChecksumBytes = sizeof(uint64_t);

const Synthetic &source() {
    static const Synthetic synthetic(kTokens, kSmallShape);
    return synthetic;
}

std::vector<codec::EncodedChunk> encode_source(const codec::EncodeParams &params) {
    Pool pool(1);
    return codec::encode(source().kv(), source().tokens(), {}, 0, kTokens, params, pool);
}

codec::EncodeParams make_delta_params() {
    codec::EncodeParams params = source().encode_params(Level::high, kCalibrated);
    const auto chunks = std::make_shared<const std::vector<codec::EncodedChunk>>(encode_source(params));
    auto base = std::make_shared<codec::DeltaReference>();
    base->tokens = source().tokens();
    base->chunks = views_of(*chunks);
    base->storage = chunks;
    params.base = base;
    return params;
}

// Holds the newest profile that an input can name, and the base of every delta, which is the source itself.
const codec::EncodeParams &delta_params() {
    static const codec::EncodeParams params = make_delta_params();
    return params;
}

const codec::EncodeParams &first_version_params() {
    static const codec::EncodeParams params = source().encode_params(Level::high, kCalibrated, {/*version=*/1});
    return params;
}

const codec::EncodeParams &params_with_profile(const Digest &id) {
    return id == first_version_params().profile->id ? first_version_params() : delta_params();
}

// After the magic, a file has its body's size, the body's checksum, and the body.
void consume_file(Bytes bytes) {
    Reader in(bytes);
    in.take(kMagicBytes + sizeof(uint64_t) + kChecksumBytes);
    const View body = in.rest();
    put<uint64_t>(&bytes[kMagicBytes], body.size);
    put(&bytes[kMagicBytes + sizeof(uint64_t)], checksum(body));

    const codec::Container container = codec::Container::read(bytes);
    if (container.raw_bytes <= kMaxRawBytes) {
        Pool pool(1);
        const codec::ProfileSource profiles = [](const Digest &id) { return params_with_profile(id).profile; };
        codec::unpack(container, profiles, nullptr, pool);
    }
}

// After the magic, a record has its header's size, the header's checksum, the header, and the payload. The header ends
// with the payload's checksum.
void consume_record(Bytes bytes) {
    Reader in(bytes);
    in.take(kMagicBytes);
    const auto header_size = in.get<uint32_t>();
    const size_t header_checksum_offset = in.offset();
    in.take(kChecksumBytes);
    const View header = in.take(header_size);
    require_valid(header_size >= kChecksumBytes, "no room for a checksum");
    const size_t payload_checksum_offset = in.offset() - kChecksumBytes;
    put(&bytes[payload_checksum_offset], checksum(in.rest()));
    put(&bytes[header_checksum_offset], checksum(header));

    const store::Record record = store::parse_record(bytes, {});
    codec::ChunkView chunk;
    chunk.begin = record.header.begin;
    chunk.count = static_cast<uint32_t>(record.header.tokens.size());
    chunk.used = chunk.count;
    chunk.payload = record.payload;
    if (record.header.base) {
        chunk.base = delta_params().base;
    }
    source().decode({chunk}, params_with_profile(codec::profile_of(chunk.payload)), 1);

    chunk.used = chunk.count / 2;
    codec::shorten(chunk);
}

// After the magic, a manifest has its body's checksum, and the body.
void consume_manifest(Bytes bytes) {
    Reader in(bytes);
    in.take(kMagicBytes + kChecksumBytes);
    put(&bytes[kMagicBytes], checksum(in.rest()));
    store::Manifest::read(bytes);
}

Bytes wrap(Wrapping wrapping, const std::vector<View> &parts) {
    Writer out;
    out.put(wrapping);
    for (const View &part : parts) {
        out.raw(part);
    }
    return std::move(out.bytes);
}

Bytes record_seed(const codec::EncodeParams &params) {
    store::Record record;
    record.header.tokens = source().tokens();
    if (params.base) {
        record.header.base.bytes[0] = 1; // any id but zero names the one base
    }
    record.payload = encode_source(params)[0].payload;
    return wrap(Wrapping::record, {record.framing(), record.payload});
}

// The file has a sliding window too. A file cannot be a delta.
Bytes file_seed(codec::EncodeParams params) {
    params.base = nullptr;
    params.window_geometry = [](const state::Shape &) { return source().geometry; };
    const Bytes state = source().with_window(8);
    Pool pool(1);
    return wrap(Wrapping::file, {codec::pack(state, state::parse(state), {}, params, pool)});
}

Bytes manifest_seed() {
    const store::Manifest manifest{"{}", {1, 2}, {{{}, {}, {}, store::Kind::chunk, 0, 18}}};
    return wrap(Wrapping::manifest, {manifest.write()});
}

} // namespace

std::vector<Bytes> seeds() {
    const std::vector<codec::EncodeParams> all_params{
        source().encode_params(Level::lossless, kUncalibrated),
        source().encode_params(Level::compact, kUncalibrated),
        source().encode_params(Level::high, kCalibrated),
        source().encode_params(Level::replay, kUncalibrated),
        first_version_params(),
        delta_params(),
    };
    std::vector<Bytes> all;
    for (const codec::EncodeParams &params : all_params) {
        all.push_back(record_seed(params));
        all.push_back(file_seed(params));
    }
    all.push_back(manifest_seed());
    return all;
}

void consume(View input) {
    Reader in(input);
    const auto wrapping = static_cast<Wrapping>(in.get<uint8_t>() % kWrappings);
    Bytes bytes = in.rest().copy();
    switch (wrapping) {
    case Wrapping::file:
        consume_file(std::move(bytes));
        break;
    case Wrapping::record:
        consume_record(std::move(bytes));
        break;
    case Wrapping::manifest:
        consume_manifest(std::move(bytes));
        break;
    }
}

} // namespace kvseq::test
