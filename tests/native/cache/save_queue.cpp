#include "cache/save_queue.h"

#include "base/clock.h"
#include "fixtures/native/check.h"

namespace kvseq::test {
namespace {

constexpr SaveQueue::Limits kTestLimits{/*soft=*/10, /*hard=*/25};

// A job that stands for one that is stuck in the disk, until `release` is set. It ignores being told to stop.
SaveQueue::Job stuck_job(std::promise<void> &release) {
    SaveQueue::Job job;
    job.bytes = 1;
    job.work = [released = release.get_future().share()](const std::atomic<bool> &) { released.wait(); };
    return job;
}

SaveQueue::Job counting_job(std::atomic<int> &n_runs, size_t bytes, Tokens tokens) {
    SaveQueue::Job job;
    job.work = [&n_runs](const std::atomic<bool> &) { ++n_runs; };
    job.bytes = bytes;
    job.tokens = std::move(tokens);
    job.is_replaceable = true;
    return job;
}

} // namespace

TEST(save_queue_bounds_what_waits_and_drops_what_is_replaced) {
    const Background background;
    SaveQueue queue(kTestLimits, background);
    std::promise<void> release;
    std::atomic<int> n_runs{0};
    CHECK(queue.wait_for_memory(1000, 0)); // a job of any size may queue alone
    queue.push(stuck_job(release));
    queue.push(counting_job(n_runs, 10, {1, 2, 3}));
    queue.push(counting_job(n_runs, 10, {7, 8}));
    CHECK(queue.pending_prefix(nullptr, {1, 2, 3, 4}) == 3);
    CHECK(queue.wait_for_memory(5, 0) && !queue.wait_for_memory(6, 0));

    queue.drop_replaced(6, nullptr, {1, 2, 3, 4});
    CHECK(queue.pending_prefix(nullptr, {1, 2, 3, 4}) == 0);
    CHECK(queue.wait_for_memory(6, 0));
    release.set_value();
    queue.flush(Deadline(-1));
    CHECK(n_runs == 1);
    background.wait(60);
}

TEST(save_queue_gives_up_on_a_stuck_job_at_the_deadline) {
    const Background background;
    SaveQueue queue(kTestLimits, background);
    std::promise<void> release;
    std::atomic<int> n_runs{0};
    queue.push(stuck_job(release));
    queue.push(counting_job(n_runs, 1, {1}));
    queue.flush(Deadline(0));
    queue.flush(Deadline(-1)); // it does not wait again for what it gave up on
    release.set_value();
    background.wait(60);
    CHECK(n_runs == 0);
}

} // namespace kvseq::test
