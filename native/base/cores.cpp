#include "base/cores.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <string>
#include <thread>

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sched.h>
#endif

namespace kvseq {
namespace {

// A list such as "0-3,8"; empty if there is no such file.
std::set<int> read_cpu_list(const std::filesystem::path &path) {
    std::ifstream file(path);
    std::set<int> cpus;
    for (int first = 0; file >> first; file.ignore()) {
        int last = first;
        if (file.peek() == '-') {
            file.ignore() >> last;
        }
        for (int cpu = first; cpu <= last; ++cpu) {
            cpus.insert(cpu);
        }
    }
    return cpus;
}

} // namespace

int count_performance_cores(const std::filesystem::path &devices, const std::vector<int> &allowed) {
    const std::set<int> efficient = read_cpu_list(devices / "cpu_atom/cpus");
    std::set<int> cores, performance_cores; // each by its first logical CPU
    for (const int cpu : allowed) {
        const std::set<int> siblings =
            read_cpu_list(devices / "system/cpu" / ("cpu" + std::to_string(cpu)) / "topology/thread_siblings_list");
        const int core = siblings.empty() ? cpu : *siblings.begin();
        cores.insert(core);
        if (efficient.count(cpu) == 0) {
            performance_cores.insert(core);
        }
    }
    return static_cast<int>(performance_cores.empty() ? cores.size() : performance_cores.size());
}

int count_performance_cores() {
#ifdef __APPLE__
    for (const char *name : {"hw.perflevel0.physicalcpu", "hw.physicalcpu"}) {
        int count = 0;
        size_t size = sizeof count;
        if (sysctlbyname(name, &count, &size, nullptr, 0) == 0 && count > 0) {
            return count;
        }
    }
#elif defined(__linux__)
    if (cpu_set_t mask; sched_getaffinity(0, sizeof mask, &mask) == 0) {
        std::vector<int> allowed;
        for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
            if (CPU_ISSET(cpu, &mask)) {
                allowed.push_back(cpu);
            }
        }
        return count_performance_cores("/sys/devices", allowed);
    }
#endif
    return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

} // namespace kvseq
