#include "cache/store_reads.h"

#include "base/clock.h"
#include "fixtures/native/check.h"

namespace kvseq::test {

TEST(cache_starts_no_read_while_an_abandoned_one_is_stuck) {
    const Background background;
    StoreReads reads(background);
    std::promise<int> disk;
    TimedRead<int> stuck(reads, /*timeout=*/0, [answer = disk.get_future().share()] { return answer.get(); });
    CHECK(stuck.wait(Deadline(-1)));
    CHECK(status_of([&] { stuck.get(); }) == KVSEQ_ERR_IO);

    TimedRead<int> next(reads, /*timeout=*/60, [] { return 1; });
    CHECK(next.wait(Deadline(-1)));
    CHECK(status_of([&] { next.get(); }) == KVSEQ_ERR_IO);

    disk.set_value(0);
    background.wait(60);
    TimedRead<int> later(reads, /*timeout=*/60, [] { return 2; });
    CHECK(later.wait(Deadline(-1)) && later.get() == 2);
    background.wait(60);
}

} // namespace kvseq::test
