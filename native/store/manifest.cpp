#include "store/manifest.h"

namespace kvseq::store {
namespace {

constexpr uint32_t kManifestMagic = 0x4d53564b; // "KVSM"
constexpr uint32_t kManifestVersion = 1;
constexpr const char *kPrefix = "kvseq-1/";
constexpr uint32_t kFirstMark = 16, kMarkSpacing = 256;

} // namespace

std::vector<uint32_t> marks_of(size_t n_tokens) {
    std::vector<uint32_t> marks;
    for (uint32_t mark = kFirstMark; mark < n_tokens; mark += std::min(mark, kMarkSpacing)) {
        marks.push_back(mark);
    }
    if (n_tokens >= kFirstMark) {
        marks.push_back(n_tokens);
    }
    return marks;
}

std::string manifest_name(const Digest &identity, Level level, const Tokens &tokens, uint32_t mark) {
    Writer key;
    key.put(identity);
    key.put(level);
    key.raw({tokens.data(), mark * sizeof(int32_t)});
    return join(kPrefix, "prefixes/", secure_digest(key.bytes).hex());
}

std::string record_name(const Digest &content) { return join(kPrefix, "records/", content.hex(), ".rec"); }
std::string profile_name(const Digest &id) { return join(kPrefix, "profiles/", id.hex(), ".gguf"); }

Bytes Manifest::write() const {
    Writer body, out;
    body.block(probe);
    write_tokens(body, tail);
    for (const Item &item : items) {
        body.put(std::array{item.id, item.content, item.profile});
        body.put(item.kind);
        body.varint(item.begin);
        body.varint(item.end);
    }
    out.put(kManifestMagic);
    out.put(kManifestVersion);
    out.put(checksum(body.bytes));
    out.raw(body.bytes);
    return std::move(out.bytes);
}

Manifest Manifest::read(View bytes) {
    Reader in(bytes);
    require_sound(in.get<uint32_t>() == kManifestMagic, "not a kvseq manifest");
    const auto version = in.get<uint32_t>();
    require_sound(version > 0, "a manifest of version 0");
    require_supported("manifest version", version, kManifestVersion);
    const auto sum = in.get<uint64_t>();
    require_sound(sum == checksum(Reader(in).rest()), "a manifest fails its checksum");
    Manifest manifest;
    manifest.probe = in.block().text();
    manifest.tail = read_tokens(in);
    while (in.left()) {
        const auto [id, content, profile] = in.get<std::array<Digest, 3>>();
        const auto kind = in.get<Kind>();
        const auto begin = static_cast<uint32_t>(in.varint(INT32_MAX)),
                   end = static_cast<uint32_t>(in.varint(INT32_MAX));
        require_sound(kind == Kind::chunk ? begin < end : kind == Kind::snapshot && begin == end,
                      "a manifest names an impossible record");
        manifest.items.push_back({id, content, profile, kind, begin, end});
    }
    return manifest;
}

} // namespace kvseq::store
