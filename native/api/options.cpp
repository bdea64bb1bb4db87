// kvseq.h: options, and the choice of libllama.
#include "api/boundary.h"
#include "llama/binding.h"
#include "options/settings.h"

using namespace kvseq;
using namespace kvseq::api;

namespace {

// A shared store whose objects the host moves.
class CallbackRemote : public store::Remote {
  public:
    CallbackRemote(kvseq_transfer_fn transfer, void *user) : transfer_(transfer), user_(user) {}

    std::optional<Bytes> get(const std::string &name, double seconds) const override { return call(name, {}, seconds); }
    void put(const std::string &name, Bytes content, double seconds) const override { call(name, content, seconds); }
    bool calls_host() const override { return true; }

  private:
    std::optional<Bytes> call(const std::string &name, View content, double seconds) const {
        kvseq_buffer *returned = nullptr;
        const kvseq_status status = transfer_(name.c_str(), content.data, content.size, seconds, &returned, user_);
        const std::unique_ptr<kvseq_buffer> result(returned);
        if (status != KVSEQ_OK) {
            fail(KVSEQ_ERR_IO, result ? result->view().text() : "a transfer failed");
        }
        if (!result) {
            return std::nullopt;
        }
        return result->view().copy();
    }

    kvseq_transfer_fn transfer_;
    void *user_;
};

} // namespace

kvseq_status kvseq_use_llama(const char *library_path) {
    return guarded([&] { use_llama(required(library_path)); });
}

kvseq_options *kvseq_options_new(void) { return new (std::nothrow) kvseq_options(); }

void kvseq_options_free(kvseq_options *options) { delete options; }

kvseq_status kvseq_options_set(kvseq_options *options, const char *name, const char *value) {
    return guarded([&] { required(options)->set(required(name), required(value)); });
}

kvseq_status kvseq_options_set_shared(kvseq_options *options, kvseq_transfer_fn transfer, void *user) {
    return guarded(
        [&] { required(options)->store.shared = std::make_shared<const CallbackRemote>(required(transfer), user); });
}
