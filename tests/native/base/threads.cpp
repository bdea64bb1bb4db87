// The thread pool.
#include "base/threads.h"

#include "fixtures/native/check.h"

#include <atomic>
#include <vector>

namespace kvseq::test {
namespace {

TEST(a_pool_runs_each_task_once_and_passes_on_failures) {
    Pool pool(4);
    for (size_t count = 0; count < 300; ++count) {
        std::vector<std::atomic<int>> n_calls(count);
        pool.each(count, [&](size_t i) { ++n_calls[i]; });
        for (const std::atomic<int> &n : n_calls) {
            CHECK(n == 1);
        }

        const auto fail_in_the_middle = [&](size_t i) {
            if (i == count / 2) {
                fail(KVSEQ_ERR_FORMAT, "this task fails");
            }
        };
        CHECK(status_of([&] { pool.each(count + 1, fail_in_the_middle); }) == KVSEQ_ERR_FORMAT);
    }
}

} // namespace
} // namespace kvseq::test
