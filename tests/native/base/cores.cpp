// The default number of threads, on CPUs as Linux describes them.
#include "base/cores.h"

#include "fixtures/native/check.h"
#include "fixtures/native/toy_cache.h"

#include <fstream>

namespace kvseq::test {
namespace {

void describe(const Path &path, const char *cpus) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << cpus << '\n';
}

TEST(threads_default_to_one_for_each_performance_core) {
    const TemporaryFolder devices;
    const std::vector<int> all{0, 1, 2, 3, 4, 5, 6};
    CHECK(count_performance_cores(devices.path, all) == 7);

    const std::array siblings{"0-1", "0-1", "2,4", "3", "2,4", "5", "6"};
    for (const int cpu : all) {
        describe(devices.path / join("system/cpu/cpu", cpu, "/topology/thread_siblings_list"), siblings.at(cpu));
    }
    CHECK(count_performance_cores(devices.path, all) == 5);

    describe(devices.path / "cpu_atom/cpus", "3,5-6");
    CHECK(count_performance_cores(devices.path, all) == 2);
    CHECK(count_performance_cores(devices.path, {1, 3}) == 1);
    CHECK(count_performance_cores(devices.path, {3, 5, 6}) == 3);
}

} // namespace
} // namespace kvseq::test
