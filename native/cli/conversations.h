// Named chats, kept as records so that the store's cap, checks and privacy cover them.
#pragma once

#include "base/json.h"
#include "options/settings.h"

namespace kvseq {

class Conversation {
  public:
    Conversation(const Settings &settings, std::string name);

    // An array of {"role", "content"}; empty for a new name. Throws if it is there but cannot be read, since going on
    // would replace it.
    Json load() const;
    // A failure is a warning: the chat goes on.
    void save(const Json &messages) const;

  private:
    store::Store store_;
    std::string name_;
    Digest id_;
};

} // namespace kvseq
