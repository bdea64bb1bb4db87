// Where a shared store's objects are: all that it needs is to get one by name, and to put one.
#pragma once

#include "base/files.h"

#include <memory>

namespace kvseq::store {

// Threads may share one. Both methods throw KVSEQ_ERR_IO if they fail, or take over `seconds`.
class Remote {
  public:
    virtual ~Remote() = default;

    // Nothing if there is no such object.
    virtual std::optional<Bytes> get(const std::string &name, double seconds) const = 0;
    // Readers see the old object or the new one.
    virtual void put(const std::string &name, Bytes content, double seconds) const = 0;
    // Whether those run the host's code, which must not be called once its cache is detached.
    virtual bool calls_host() const { return false; }
};

// A folder, which may be a network mount that hangs.
std::shared_ptr<const Remote> remote_folder(const Path &folder);

} // namespace kvseq::store
