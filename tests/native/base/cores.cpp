// The default number of threads, on made-up CPUs that are described as Linux describes real ones.
#include "base/cores.h"

#include "fixtures/native/check.h"
#include "fixtures/native/temporary_folder.h"

#include <array>
#include <fstream>
#include <vector>

namespace kvseq::test {
namespace {

void write_cpu_list(const Path &path, const char *cpus) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << cpus << '\n';
}

TEST(threads_default_to_one_for_each_performance_core) {
    const TemporaryFolder devices;
    const std::vector<int> all_cpus{0, 1, 2, 3, 4, 5, 6};

    // With no description, each logical CPU counts as a core.
    CHECK(count_performance_cores(devices.path, all_cpus) == 7);

    // CPUs 0 and 1 share a core, and so do 2 and 4.
    const std::array siblings{"0-1", "0-1", "2,4", "3", "2,4", "5", "6"};
    for (const int cpu : all_cpus) {
        write_cpu_list(devices.path / join("system/cpu/cpu", cpu, "/topology/thread_siblings_list"), siblings.at(cpu));
    }
    CHECK(count_performance_cores(devices.path, all_cpus) == 5);

    // CPUs 3, 5 and 6 are efficiency cores, which count only if the process may use no other.
    write_cpu_list(devices.path / "cpu_atom/cpus", "3,5-6");
    CHECK(count_performance_cores(devices.path, all_cpus) == 2);
    CHECK(count_performance_cores(devices.path, {1, 3}) == 1);
    CHECK(count_performance_cores(devices.path, {3, 5, 6}) == 3);
}

} // namespace
} // namespace kvseq::test
