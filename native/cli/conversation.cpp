#include "cli/conversation.h"

#include "base/bytes.h"
#include "base/error.h"
#include "cache/record_check.h"

#include <utility>

namespace kvseq::cli {
namespace {

Digest conversation_id(const std::string &name_space, const std::string &name) {
    Writer key;
    key.block(std::string("conversation"));
    key.block(name_space);
    key.block(name);
    return secure_digest(key.bytes);
}

} // namespace

Conversation::Conversation(const Settings &settings, std::string name)
    : store_(settings.store.open()), name_(std::move(name)), id_(conversation_id(settings.cache.name_space, name_)) {
    // Every reply waits for a save, so a save must not wait long for another process's lock.
    store_.lock().use_short_timeout();
}

Json Conversation::load() const {
    try {
        const auto record = store_.load(id_, json_payload);
        if (!record) {
            return Json::array();
        }
        return json_payload(*record).at("messages");
    } catch (const Error &error) {
        fail(error.status(), "cannot resume '", name_, "': ", error.what());
    }
}

void Conversation::save(const Json &messages) const {
    const std::string payload = dump({{"name", name_}, {"messages", messages}});
    store::Record record;
    record.header.kind = store::Kind::conversation;
    record.header.id = id_;
    record.payload = View(payload).copy();
    try {
        if (!store_.replace(record)) {
            store_.warn_once("the conversation does not fit in the cache, and is not kept");
        }
    } catch (const Error &error) {
        store_.warn_once(join("the conversation is not kept: ", error.what()));
    }
}

} // namespace kvseq::cli
