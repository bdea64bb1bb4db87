#include "host/conversations.h"

#include "base/log.h"

namespace kvseq::host {
namespace {

Digest id_of(const Settings &settings, const std::string &name) {
    Writer key;
    key.block(std::string("conversation"));
    key.block(settings.space);
    key.block(name);
    return secure_digest(key.bytes);
}

} // namespace

Json load_conversation(const Settings &settings, const std::string &name) {
    const auto record = settings.store().read(id_of(settings, name));
    return record ? Json::parse(record->payload).at("messages") : Json::array();
}

void save_conversation(const Settings &settings, const std::string &name, const Json &messages) {
    store::Record record;
    record.header.kind = store::Kind::conversation;
    record.header.id = id_of(settings, name);
    record.payload = View(dump({{"name", name}, {"messages", messages}})).copy();
    try {
        if (!settings.store().replace(record)) {
            warn("the conversation does not fit in the cache, and is not kept");
        }
    } catch (const Error &error) {
        warn("the conversation is not kept: ", error.what());
    }
}

} // namespace kvseq::host
