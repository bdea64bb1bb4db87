#include "remote/transfer.h"

namespace kvseq {
namespace {

// Runs `call`, and says in any error that it is the shared store's.
template <class Call> auto blame_shared_store(const Call &call) {
    try {
        return call();
    } catch (const std::runtime_error &error) {
        fail(KVSEQ_ERR_IO, "the shared store: ", error.what());
    }
}

} // namespace

Transfer::Transfer(const StoreOptions &options, double default_timeout, const std::atomic<bool> *stop)
    : remote_(options.shared), timeout_(options.shared_timeout.value_or(default_timeout)), stop_(stop) {
    if (!remote_) {
        fail(KVSEQ_ERR_ARGUMENT, "this needs a shared store: give it with --shared");
    }
}

double Transfer::seconds_left() const {
    check_stop(stop_);
    const double left = timeout_.left();
    if (left == 0) {
        fail(KVSEQ_ERR_IO, "it did not answer in time");
    }
    return left;
}

std::optional<Bytes> Transfer::get(const std::string &name) {
    std::optional<Bytes> object = blame_shared_store([&] { return remote_->get(name, seconds_left()); });
    if (object) {
        bytes_received_ += object->size();
    }
    return object;
}

void Transfer::put_if_different(const std::string &name, Bytes content) {
    blame_shared_store([&] {
        if (remote_->get(name, seconds_left()) != content) {
            bytes_sent_ += content.size();
            remote_->put(name, std::move(content), seconds_left());
        }
    });
}

void Transfer::in_parallel(size_t count, const std::function<void(size_t)> &task) {
    if (count > 0) {
        Pool pool(static_cast<int>(std::min(count, kMaxParallel)));
        pool.each(count, task);
    }
}

} // namespace kvseq
