// Named chats, kept as records so that the store's cap, checks and privacy cover them.
#pragma once

#include "host/json.h"
#include "host/settings.h"

namespace kvseq::host {

// An array of {"role", "content"}; empty for a new name.
Json load_conversation(const Settings &settings, const std::string &name);
// A failure is a warning: the chat goes on.
void save_conversation(const Settings &settings, const std::string &name, const Json &messages);

} // namespace kvseq::host
