// Calibration and compaction run only while the host is idle.
#include "base/power.h"
#include "store/raw_tier.h"
#include "support/fake_host.h"

namespace kvseq::test {
namespace {

// Long enough that work which was allowed to go on would have been seen to.
void wait_a_little() { std::this_thread::sleep_for(as_duration(0.2)); }

bool comes_true(const std::function<bool()> &condition) {
    const Deadline deadline(60);
    while (!condition() && !deadline.has_passed()) {
        std::this_thread::sleep_for(as_duration(0.005));
    }
    return condition();
}

} // namespace

TEST(idle_work_makes_room_in_the_raw_tier) {
    const TemporaryFolder folder;
    Settings settings = settings_in(folder);
    settings.store.max_raw_bytes = 300 << 10;
    const auto raw_bytes = [&] { return store::RawTier::of(settings.store.open()).bytes(); };
    FakeHost host(settings);
    host.read_and_save(concatenate({'A'}, random_tokens(1000, 1)));
    host.read_and_save(concatenate({'B'}, random_tokens(1000, 2)));
    host.session.flush(/*seconds=*/-1);
    wait_a_little();
    const uint64_t while_busy = raw_bytes();
    CHECK(while_busy > 250 << 10);

    host.session.set_idle(true);
    CHECK(comes_true([&] { return raw_bytes() < while_busy; }));
    wait_a_little();
    CHECK(raw_bytes() > 100 << 10); // The recent prompt is not cold.
}

TEST(idle_work_pauses_for_a_request_and_ends_with_the_session) {
    if (is_on_battery()) {
        return; // Nothing is calibrated then.
    }
    const TemporaryFolder folder;
    const auto n_tasks = std::make_shared<std::atomic<size_t>>(0);
    const auto has_ended = std::make_shared<std::atomic<bool>>(false);
    const auto never_done = [=](CacheResources &, const CalibrationRequest &, Pool &pool, Progress &) {
        *has_ended = status_of([&] {
                         while (true) {
                             pool.each(4, [&](size_t) { ++*n_tasks; });
                         }
                     }) == KVSEQ_ERR_CANCELLED;
    };
    {
        FakeHost host(settings_in(folder), {}, /*build=*/0, never_done);
        host.read_and_save(random_tokens(300, 1));
        host.session.flush(/*seconds=*/-1);
        wait_a_little();
        CHECK(*n_tasks == 0);

        host.session.set_idle(true);
        CHECK(comes_true([&] { return *n_tasks > 0; }));
        host.session.set_idle(false);
        const size_t at_request = *n_tasks;
        wait_a_little();
        CHECK(*n_tasks <= at_request + 2); // one for each thread

        host.session.set_idle(true);
        CHECK(comes_true([&] { return *n_tasks > at_request + 2; }));
    }
    CHECK(comes_true([&] { return has_ended->load(); }));
}

TEST(paused_work_gives_up_and_is_taken_up_again) {
    HostActivity activity({/*idle_after=*/0.01, /*max_pause=*/0.05, /*look_again=*/3600});
    activity.set_idle(true);
    CHECK(activity.wait_for_work());
    activity.set_idle(false);
    CHECK(status_of([&] { activity.pause_while_busy(); }) == KVSEQ_ERR_CANCELLED);
    activity.set_idle(true);
    CHECK(activity.wait_for_work());
    activity.close();
    CHECK(!activity.wait_for_work());
}

} // namespace kvseq::test
