#include "remote/transfer.h"

namespace kvseq {
namespace {

template <class Call> auto naming_the_store(const Call &call) {
    try {
        return call();
    } catch (const std::runtime_error &error) {
        fail(KVSEQ_ERR_IO, "the shared store: ", error.what());
    }
}

} // namespace

Transfer::Transfer(const Settings &settings, double default_seconds, const std::atomic<bool> *stop)
    : remote_(settings.shared), seconds_(settings.shared_seconds.value_or(default_seconds)), stop_(stop) {
    if (!remote_) {
        fail(KVSEQ_ERR_ARGUMENT, "this needs a shared store: give it with --shared");
    }
}

double Transfer::seconds_left() const {
    check_stop(stop_);
    const double left = seconds_ - clock_.seconds();
    if (left <= 0) {
        fail(KVSEQ_ERR_IO, "it did not answer in time");
    }
    return left;
}

std::optional<Bytes> Transfer::get(const std::string &name) {
    std::optional<Bytes> object = naming_the_store([&] { return remote_->get(name, seconds_left()); });
    received_ += object ? object->size() : 0;
    return object;
}

void Transfer::put_if_new(const std::string &name, Bytes content) {
    if (naming_the_store([&] { return remote_->get(name, seconds_left()); }) != content) {
        sent_ += content.size();
        naming_the_store([&] { remote_->put(name, std::move(content), seconds_left()); });
    }
}

void Transfer::each(size_t count, const std::function<void(size_t)> &task) {
    if (count) {
        Pool(static_cast<int>(std::min(count, kWidth))).each(count, task);
    }
}

} // namespace kvseq
