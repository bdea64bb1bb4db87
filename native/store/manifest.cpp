#include "store/manifest.h"

#include "base/error.h"

#include <algorithm>
#include <utility>

namespace kvseq::store {
namespace {

constexpr uint32_t kManifestMagic = 0x4d53564b; // "KVSM"
constexpr uint32_t kManifestVersion = 1;

// The name of every object starts with this.
constexpr const char *kObjectNamePrefix = "kvseq-1/";

// The marks double from the first, until they are this far apart. Both numbers are a part of the format.
constexpr uint32_t kFirstMark = 16;
constexpr uint32_t kMaxMarkSpacing = 256;

void write_item(Writer &out, const Manifest::Item &item) {
    out.put(item.id);
    out.put(item.content);
    out.put(item.profile);
    out.put(item.kind);
    out.varint(item.begin);
    out.varint(item.end);
}

Manifest::Item read_item(Reader &in) {
    Manifest::Item item;
    item.id = in.get<Digest>();
    item.content = in.get<Digest>();
    item.profile = in.get<Digest>();
    item.kind = in.get<Kind>();
    item.begin = static_cast<uint32_t>(in.varint(INT32_MAX));
    item.end = static_cast<uint32_t>(in.varint(INT32_MAX));

    const bool is_valid_chunk = item.kind == Kind::chunk && item.begin < item.end;
    const bool is_valid_checkpoint = item.kind == Kind::checkpoint && item.begin == item.end;
    require_valid(is_valid_chunk || is_valid_checkpoint, "a manifest names an impossible record");
    return item;
}

// Checks a manifest's magic, version and checksum, and returns the bytes after them.
View checked_manifest_body(View bytes) {
    Reader in(bytes);
    require_valid(in.get<uint32_t>() == kManifestMagic, "not a kvseq manifest");
    const auto version = in.get<uint32_t>();
    require_valid(version > 0, "a manifest has version 0");
    require_supported("manifest version", version, kManifestVersion);
    const auto body_checksum = in.get<uint64_t>();
    const View body = in.rest();
    require_valid(checksum(body) == body_checksum, "a manifest fails its checksum");
    return body;
}

} // namespace

std::vector<uint32_t> marks_of(size_t n_tokens) {
    std::vector<uint32_t> marks;
    for (uint32_t mark = kFirstMark; mark < n_tokens; mark += std::min(mark, kMaxMarkSpacing)) {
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
    key.raw(View(tokens.data(), mark * sizeof(int32_t)));
    return join(kObjectNamePrefix, "prefixes/", secure_digest(key.bytes).hex());
}

std::string record_name(const Digest &content) { return join(kObjectNamePrefix, "records/", content.hex(), ".rec"); }

std::string profile_name(const Digest &id) { return join(kObjectNamePrefix, "profiles/", id.hex(), ".gguf"); }

Bytes Manifest::write() const {
    Writer body;
    body.block(probe);
    write_tokens(body, tail);
    for (const Item &item : items) {
        write_item(body, item);
    }

    Writer out;
    out.put(kManifestMagic);
    out.put(kManifestVersion);
    out.put(checksum(body.bytes));
    out.raw(body.bytes);
    return std::move(out.bytes);
}

Manifest Manifest::read(View bytes) {
    Reader in(checked_manifest_body(bytes));
    Manifest manifest;
    manifest.probe = in.block().text();
    manifest.tail = read_tokens(in);
    while (in.left() > 0) {
        manifest.items.push_back(read_item(in));
    }
    return manifest;
}

} // namespace kvseq::store
