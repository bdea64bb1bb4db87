#include "cache/record_check.h"

#include "cache/raw_chunk.h"
#include "codec/checkpoint.h"

namespace kvseq {
namespace {

void check_payload(const store::Record &record, Profiles &profiles) {
    const store::Header &header = record.header;
    const auto own_profile = [&](const Digest &id) {
        require_valid(id == header.profile, "a payload names another profile than its header");
        try {
            return profiles.by_id(id);
        } catch (const Error &error) {
            throw Error(error.status(), error.what(), Fault::unreadable);
        }
    };
    if (header.kind == store::Kind::root || header.kind == store::Kind::conversation) {
        json_payload(record);
    } else if (header.kind == store::Kind::checkpoint) {
        codec::verify_checkpoint(record.payload, own_profile);
    } else if (header.coding == store::Coding::raw) {
        RawChunk::read(record);
    } else if (header.kind == store::Kind::chunk && header.level != Level::replay) {
        const auto n_tokens = static_cast<uint32_t>(header.tokens.size());
        const codec::ChunkView chunk{header.begin, /*count=*/n_tokens, /*used=*/n_tokens, record.payload};
        codec::check(chunk, /*token_bytes=*/header.raw_bytes / n_tokens, own_profile);
    }
}

} // namespace

Json json_payload(const store::Record &record) {
    Json parsed = Json::parse(record.payload, /*cb=*/nullptr, /*allow_exceptions=*/false);
    require_valid(parsed.is_object(), "a record holds no JSON object");
    return parsed;
}

void check_payload_header(const store::Record &record) {
    if (record.header.coding == store::Coding::raw) {
        RawChunk::read(record);
    } else {
        codec::Payload::read(record.payload);
    }
}

store::PayloadCheck record_check(Profiles &profiles) {
    return [&profiles](const store::Record &record) { check_payload(record, profiles); };
}

} // namespace kvseq
