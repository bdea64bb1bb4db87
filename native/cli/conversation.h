// The messages of a named chat. They are kept as a record in the store, so that the store's size cap, checksums and
// file permissions cover them.
#pragma once

#include "base/digest.h"
#include "base/json.h"
#include "options/settings.h"
#include "store/store.h"

#include <string>

namespace kvseq::cli {

class Conversation {
  public:
    Conversation(const Settings &settings, std::string name);

    // Returns an array of objects that have a "role" and a "content". The array is empty for a new name. Throws if the
    // conversation exists but cannot be read, since the next save would replace it.
    Json load() const;

    // Replaces the stored messages. A failure is only a warning, so that the chat can go on.
    void save(const Json &messages) const;

  private:
    store::Store store_;
    std::string name_;
    Digest id_;
};

} // namespace kvseq::cli
