#include "store/record.h"

namespace kvseq::store {
namespace {

constexpr uint32_t kRecordMagic = 0x5253564b; // "KVSR"
constexpr uint32_t kRecordVersion = 1;
constexpr size_t kPreambleBytes = 20; // magic, version, the header's size and its checksum

struct Frame {
    Header header;
    uint64_t payload_offset = 0, payload_checksum = 0;
};

// Reads as InputFile does.
struct MemoryFile {
    View bytes;

    uint64_t size() const { return bytes.size; }
    Bytes read(uint64_t offset, size_t count) const {
        Reader in(bytes);
        in.take(offset);
        return in.take(count).copy();
    }
};

template <class File> Frame read_frame(const File &file, const std::string &name) {
    const Bytes preamble = file.read(0, kPreambleBytes);
    Reader lead(preamble);
    require_sound(lead.get<uint32_t>() == kRecordMagic, "not a kvseq record");
    const auto version = lead.get<uint32_t>();
    require_sound(version > 0, "a record of version 0");
    require_supported("record version", version, kRecordVersion);
    const Bytes fields = file.read(kPreambleBytes, lead.get<uint32_t>());
    require_sound(lead.get<uint64_t>() == checksum(fields), "a record's header fails its checksum");

    Reader in(fields);
    Frame frame;
    Header &header = frame.header;
    header.kind = in.get<Kind>();
    header.level = in.get<Level>();
    require_supported("record kind", static_cast<uint64_t>(header.kind), static_cast<uint64_t>(Kind::conversation));
    require_supported("level", static_cast<uint64_t>(header.level), static_cast<uint64_t>(Level::replay));
    header.id = in.get<Digest>();
    header.parent = in.get<Digest>();
    header.profile = in.get<Digest>();
    header.base = in.get<Digest>();
    header.begin = in.varint(INT32_MAX);
    header.raw_bytes = in.varint(INT64_MAX);
    header.tokens = read_tokens(in);
    frame.payload_offset = kPreambleBytes + fields.size();
    require_sound(in.varint() == file.size() - frame.payload_offset, "a record has the wrong length");
    frame.payload_checksum = in.get<uint64_t>();
    require_sound(name == header.id.hex(), "a record is under another's name");
    require_sound(header.tokens.empty() != (header.kind == Kind::chunk), "a record's tokens do not fit its kind");
    return frame;
}

template <class File> Record read_whole(const File &file, const std::string &name) {
    Frame frame = read_frame(file, name);
    Bytes payload = file.read(frame.payload_offset, file.size() - frame.payload_offset);
    require_sound(checksum(payload) == frame.payload_checksum, "a record fails its checksum");
    return {std::move(frame.header), std::move(payload)};
}

} // namespace

Digest edge_key(const Digest &parent, uint32_t position, int32_t token) {
    Writer key;
    key.put(parent);
    key.put(position);
    key.put(token);
    return digest(key.bytes);
}

Digest family_of(Digest root) {
    std::fill(root.bytes.begin() + 8, root.bytes.end(), 0);
    return root;
}

Digest Header::edge() const {
    if (kind == Kind::root) {
        return family_of(id);
    }
    return parent ? edge_key(parent, begin, tokens.empty() ? -1 : tokens[0]) : id;
}

void Record::name() {
    Writer key;
    key.put(header.parent);
    key.put(header.base);
    key.put(header.begin);
    key.put(header.level);
    key.put(digest(payload));
    key.raw(header.tokens);
    header.id = secure_digest(key.bytes);
}

Bytes Record::framing() const {
    Writer fields;
    fields.put(header.kind);
    fields.put(header.level);
    fields.put(header.id);
    fields.put(header.parent);
    fields.put(header.profile);
    fields.put(header.base);
    fields.varint(header.begin);
    fields.varint(header.raw_bytes);
    write_tokens(fields, header.tokens);
    fields.varint(payload.size());
    fields.put(checksum(payload));

    Writer out;
    out.put(kRecordMagic);
    out.put(kRecordVersion);
    out.put(static_cast<uint32_t>(fields.bytes.size()));
    out.put(checksum(fields.bytes));
    out.raw(fields.bytes);
    return std::move(out.bytes);
}

Header read_header(const Path &path) { return read_frame(InputFile(path), path.stem()).header; }

Record read_record(const Path &path, const Check &check) {
    Record record = read_whole(InputFile(path), path.stem());
    if (check) {
        check(record);
    }
    return record;
}

Record parse_record(View file, const Digest &id) { return read_whole(MemoryFile{file}, id.hex()); }

} // namespace kvseq::store
