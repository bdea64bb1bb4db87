#include "cache/record_check.h"

#include "codec/checkpoint.h"

namespace kvseq {

Json json_in(const store::Record &record) {
    Json parsed = Json::parse(record.payload, nullptr, false);
    require_sound(parsed.is_object(), "a record holds no JSON object");
    return parsed;
}

store::Check record_check(Profiles &profiles) {
    return [&profiles](const store::Record &record) {
        const store::Header &header = record.header;
        const auto own_profile = [&](const Digest &id) {
            require_sound(id == header.profile, "a payload names another profile than its header");
            try {
                return profiles.by_id(id);
            } catch (const Error &error) {
                throw Error(error.status(), error.what(), Fault::unreadable);
            }
        };
        if (header.kind == store::Kind::root || header.kind == store::Kind::conversation) {
            json_in(record);
        } else if (header.kind == store::Kind::snapshot) {
            codec::verify_checkpoint(record.payload, own_profile);
        } else if (header.kind == store::Kind::chunk && header.level != Level::replay) {
            const auto count = static_cast<uint32_t>(header.tokens.size());
            codec::check({header.begin, count, count, record.payload}, header.raw_bytes / count, own_profile);
        }
    };
}

} // namespace kvseq
