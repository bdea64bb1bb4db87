// The place where a shared store keeps its objects. It only has to get and put an object by name, so a folder or an
// object store can serve.
#pragma once

#include "base/bytes.h"
#include "base/files.h"

#include <memory>
#include <optional>
#include <string>

namespace kvseq::store {

// Threads may share one Remote. get() and put() throw KVSEQ_ERR_IO if they fail, or take longer than `timeout_seconds`.
class Remote {
  public:
    virtual ~Remote() = default;

    // Returns an object's content, or nothing if there is no such object.
    virtual std::optional<Bytes> get(const std::string &name, double timeout_seconds) const = 0;

    // Creates or replaces an object. Readers see either the old object or the whole of the new one.
    virtual void put(const std::string &name, Bytes content, double timeout_seconds) const = 0;

    // Returns whether get() and put() run the host's code. If so, they must not be called once its cache is detached.
    virtual bool calls_host() const { return false; }
};

// Returns a Remote that keeps each object as a file under `folder`. The timeouts hold even if that is a network mount
// that hangs.
std::shared_ptr<const Remote> remote_folder(const Path &folder);

} // namespace kvseq::store
