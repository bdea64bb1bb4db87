#include "store/record.h"

#include "base/error.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

namespace kvseq::store {
namespace {

constexpr uint32_t kRecordMagic = 0x5253564b; // "KVSR"
constexpr uint32_t kRecordVersion = 1;
// The preamble holds the magic, the version, the header's size and the header's checksum.
constexpr size_t kPreambleBytes = 3 * sizeof(uint32_t) + sizeof(uint64_t);

// A checkpoint has no first token, so its edge key is made with this one.
constexpr int32_t kNoToken = -1;

// All that a file says before its payload.
struct Frame {
    Header header;
    uint64_t payload_offset = 0;
    uint64_t payload_checksum = 0;
};

// Bytes in memory, with the interface of an InputFile.
struct MemoryFile {
    View bytes;

    uint64_t size() const { return bytes.size; }

    Bytes read(uint64_t offset, size_t count) const {
        Reader in(bytes);
        in.take(offset);
        return in.take(count).copy();
    }
};

// Checks the preamble, and returns the bytes of the header that follows it.
template <class File> Bytes read_header_bytes(const File &file) {
    const Bytes preamble = file.read(0, kPreambleBytes);
    Reader in(preamble);
    require_valid(in.get<uint32_t>() == kRecordMagic, "not a kvseq record");
    const auto version = in.get<uint32_t>();
    require_valid(version > 0, "a record has version 0");
    require_supported("record version", version, kRecordVersion);

    const auto header_size = in.get<uint32_t>();
    const auto header_checksum = in.get<uint64_t>();
    Bytes header_bytes = file.read(kPreambleBytes, header_size);
    require_valid(checksum(header_bytes) == header_checksum, "a record's header fails its checksum");
    return header_bytes;
}

Header parse_header(Reader &in) {
    Header header;
    const auto kind = in.get<uint8_t>();
    header.level = in.get<Level>();
    require_supported("record kind", kind, kMaxStoredKind);
    std::tie(header.kind, header.coding) = parse_stored_kind(kind);
    require_supported("level", static_cast<uint64_t>(header.level), static_cast<uint64_t>(kMaxRecordLevel));
    header.id = in.get<Digest>();
    header.parent = in.get<Digest>();
    header.profile = in.get<Digest>();
    header.base = in.get<Digest>();
    header.begin = in.varint(INT32_MAX);
    header.raw_bytes = in.varint(INT64_MAX);
    header.tokens = read_tokens(in);
    return header;
}

// `expected_id` is in hexadecimal, as in the file's name.
template <class File> Frame read_frame(const File &file, const std::string &expected_id) {
    const Bytes header_bytes = read_header_bytes(file);
    Reader in(header_bytes);
    Frame frame;
    frame.header = parse_header(in);
    frame.payload_offset = kPreambleBytes + header_bytes.size();
    const uint64_t payload_size = in.varint();
    require_valid(payload_size == file.size() - frame.payload_offset, "a record has the wrong length");
    frame.payload_checksum = in.get<uint64_t>();

    require_valid(frame.header.id.hex() == expected_id, "a record's id differs from its file's name");
    const bool is_chunk = frame.header.kind == Kind::chunk;
    const bool has_tokens = !frame.header.tokens.empty();
    require_valid(has_tokens == is_chunk, "a record's tokens do not fit its kind");
    return frame;
}

template <class File> Record read_whole_record(const File &file, const std::string &expected_id) {
    Frame frame = read_frame(file, expected_id);
    Bytes payload = file.read(frame.payload_offset, file.size() - frame.payload_offset);
    require_valid(checksum(payload) == frame.payload_checksum, "a record fails its checksum");
    return {std::move(frame.header), std::move(payload)};
}

Bytes write_framing(const Header &header, uint64_t payload_size, uint64_t payload_checksum) {
    Writer fields;
    fields.put(stored_kind(header.kind, header.coding));
    fields.put(header.level);
    fields.put(header.id);
    fields.put(header.parent);
    fields.put(header.profile);
    fields.put(header.base);
    fields.varint(header.begin);
    fields.varint(header.raw_bytes);
    write_tokens(fields, header.tokens);
    fields.varint(payload_size);
    fields.put(payload_checksum);

    Writer out;
    out.put(kRecordMagic);
    out.put(kRecordVersion);
    out.put(static_cast<uint32_t>(fields.bytes.size()));
    out.put(checksum(fields.bytes));
    out.raw(fields.bytes);
    return std::move(out.bytes);
}

} // namespace

std::pair<Kind, Coding> parse_stored_kind(uint8_t number) {
    const auto last_kind = static_cast<uint8_t>(Kind::conversation);
    if (number <= last_kind) {
        return {static_cast<Kind>(number), Coding::predicted};
    }
    return {Kind::chunk, static_cast<Coding>(number - last_kind)};
}

Digest edge_key(const Digest &parent, uint32_t position, int32_t token) {
    Writer key;
    key.put(parent);
    key.put(position);
    key.put(token);
    return digest(key.bytes);
}

Digest family_of(Digest root) {
    std::fill(root.bytes.begin() + kFamilyBytes, root.bytes.end(), 0);
    return root;
}

Digest Header::edge() const {
    if (kind == Kind::root) {
        return family_of(id);
    }
    if (!parent) {
        return id;
    }
    const int32_t first_token = tokens.empty() ? kNoToken : tokens.front();
    return edge_key(parent, begin, first_token);
}

void Record::name() {
    if (header.coding == Coding::raw) {
        header.id = random_digest();
        return;
    }
    Writer key;
    key.put(header.parent);
    key.put(header.base);
    key.put(header.begin);
    key.put(header.level);
    key.put(digest(payload));
    key.raw(header.tokens);
    header.id = secure_digest(key.bytes);
}

Bytes Record::framing() const { return write_framing(header, payload.size(), checksum(payload)); }

uint64_t Record::file_size() const {
    return write_framing(header, payload.size(), /*payload_checksum=*/0).size() + payload.size();
}

Header read_header(const Path &path) { return read_frame(InputFile(path), path.stem()).header; }

Record read_record(const Path &path, const PayloadCheck &check) {
    Record record = read_whole_record(InputFile(path), path.stem());
    if (check) {
        check(record);
    }
    return record;
}

Record parse_record(View file, const Digest &id) { return read_whole_record(MemoryFile{file}, id.hex()); }

PayloadStream::PayloadStream(const Path &path) : file_(path) {
    Frame frame = read_frame(file_, path.stem());
    header_ = std::move(frame.header);
    offset_ = frame.payload_offset;
    expected_checksum_ = frame.payload_checksum;
}

void PayloadStream::read(void *out, size_t size) {
    file_.read(offset_, out, size);
    checksummer_.add({out, size});
    offset_ += size;
    require_valid(left() > 0 || checksummer_.result() == expected_checksum_, "a record fails its checksum");
}

} // namespace kvseq::store
