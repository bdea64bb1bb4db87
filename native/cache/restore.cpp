#include "cache/restore.h"

#include "base/clock.h"
#include "base/log.h"

namespace kvseq {
namespace {

// How long a host that polls is kept writing, before its other sequences get their turn.
constexpr double kWriteSliceSeconds = 0.005;

// The body of the decoding thread.
auto decoder_for(std::function<void(PartChannel &)> decode, std::shared_ptr<PartChannel> channel, store::Store store) {
    return [decode = std::move(decode), channel = std::move(channel), store = std::move(store)] {
        try {
            decode(*channel);
        } catch (const std::exception &error) {
            if (!channel->cancelled()) {
                store.warn_once(join("not restored: ", error.what()));
            }
        }
        channel->close();
    };
}

} // namespace

Restore::Restore(Engine &engine, SeqId sequence, RestoreSource source, StoreReads &reads, double timeout,
                 store::Store store)
    : engine_(engine), sequence_(sequence), reads_(reads), store_(std::move(store)), tokens_(std::move(source.tokens)),
      n_held_at_start_(source.n_held), needs_checkpoint_(source.has_checkpoint),
      decoder_(reads.start(decoder_for(std::move(source.decode), channel_, store_))),
      timeout_(decoder_.has_started() ? timeout : 0), n_held_(source.n_held) {}

Restore::~Restore() { channel_->cancel(); }

Restore::State Restore::step(const Deadline &deadline) {
    while (true) {
        if (!part_) {
            switch (channel_->receive(part_, timeout_, deadline)) {
            case PartChannel::Event::received:
                break;
            case PartChannel::Event::none_yet:
                return State::working;
            case PartChannel::Event::closed:
                decoder_has_ended_ = true;
                return finish();
            case PartChannel::Event::timed_out:
                has_timed_out_ = true;
                store_.warn_once(join("not restored: ", reads_.abandon(decoder_).what()));
                return finish();
            }
        }

        const WriteResult::Status status = write_part(deadline);
        if (status == WriteResult::Status::more) {
            return State::working;
        }
        if (status != WriteResult::Status::done) {
            return handle_failed_write(status, deadline);
        }
        has_checkpoint_ = part_->has_checkpoint;
        part_.reset();
        if (is_complete() && has_checkpoint_ == needs_checkpoint_) {
            return finish();
        }
    }
}

WriteResult::Status Restore::write_part(const Deadline &deadline) {
    const Stopwatch writing;
    while (true) {
        const WriteResult result = engine_.write(sequence_, *part_, tokens_, n_held_);
        n_held_ = result.n_held;
        const bool slice_is_over = !deadline.is_unlimited() && writing.seconds() > kWriteSliceSeconds;
        if (result.status != WriteResult::Status::more || slice_is_over) {
            return result.status;
        }
    }
}

Restore::State Restore::handle_failed_write(WriteResult::Status status, const Deadline &deadline) {
    // Only a host that polls has other sequences that it could free.
    if (status == WriteResult::Status::full && !deadline.is_unlimited() && !has_asked_for_room_) {
        has_asked_for_room_ = true;
        return State::needs_room;
    }
    warn("not restored in full: llama.cpp refused the state", engine_.take_error());
    if (needs_checkpoint_) {
        n_held_ = 0; // the checkpoint that the sequence had may be half overwritten
    }
    return finish();
}

Restore::State Restore::finish() {
    channel_->cancel();
    if (needs_checkpoint_ && !has_checkpoint_) {
        n_held_ = std::min(n_held_, n_held_at_start_); // attention that has run ahead of its checkpoint is of no use
    }
    n_held_ = engine_.truncate(sequence_, n_held_);
    return State::done;
}

} // namespace kvseq
