#include "cli/conversations.h"

#include "cache/record_check.h"

namespace kvseq {

Conversation::Conversation(const Settings &settings, std::string name)
    : store_(settings.store.open()), name_(std::move(name)) {
    Writer key;
    key.block(std::string("conversation"));
    key.block(settings.cache.name_space);
    key.block(name_);
    id_ = secure_digest(key.bytes);
    store_.lock().hurry(); // each reply waits for its save
}

Json Conversation::load() const {
    try {
        const auto record = store_.load(id_, json_payload);
        return record ? json_payload(*record).at("messages") : Json::array();
    } catch (const Error &error) {
        fail(error.status(), "cannot resume '", name_, "': ", error.what());
    }
}

void Conversation::save(const Json &messages) const {
    store::Record record;
    record.header.kind = store::Kind::conversation;
    record.header.id = id_;
    record.payload = View(dump({{"name", name_}, {"messages", messages}})).copy();
    try {
        if (!store_.replace(record)) {
            store_.complain("the conversation does not fit in the cache, and is not kept");
        }
    } catch (const Error &error) {
        store_.complain(join("the conversation is not kept: ", error.what()));
    }
}

} // namespace kvseq
