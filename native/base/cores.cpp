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

// Reads a list of logical CPUs, such as "0-3,8". The result is empty if there is no such file.
std::set<int> read_cpu_list(const std::filesystem::path &path) {
    std::ifstream file(path);
    std::set<int> cpus;
    int first = 0;
    while (file >> first) {
        int last = first;
        if (file.peek() == '-') {
            file.ignore();
            file >> last;
        }
        for (int cpu = first; cpu <= last; ++cpu) {
            cpus.insert(cpu);
        }
        file.ignore(); // the comma
    }
    return cpus;
}

// Identifies the physical core of a logical CPU, by the first logical CPU that shares it.
int core_of(const std::filesystem::path &devices, int cpu) {
    const std::filesystem::path folder = devices / "system/cpu" / ("cpu" + std::to_string(cpu));
    const std::set<int> siblings = read_cpu_list(folder / "topology/thread_siblings_list");
    return siblings.empty() ? cpu : *siblings.begin();
}

} // namespace

int count_performance_cores(const std::filesystem::path &devices, const std::vector<int> &allowed) {
    const std::set<int> efficiency_cpus = read_cpu_list(devices / "cpu_atom/cpus");
    std::set<int> all_cores;
    std::set<int> performance_cores;
    for (const int cpu : allowed) {
        const int core = core_of(devices, cpu);
        all_cores.insert(core);
        if (efficiency_cpus.count(cpu) == 0) {
            performance_cores.insert(core);
        }
    }
    return static_cast<int>(performance_cores.empty() ? all_cores.size() : performance_cores.size());
}

int count_performance_cores() {
#ifdef __APPLE__
    // Only Macs with two kinds of core have the first name.
    for (const char *name : {"hw.perflevel0.physicalcpu", "hw.physicalcpu"}) {
        int count = 0;
        size_t size = sizeof count;
        if (sysctlbyname(name, &count, &size, nullptr, 0) == 0 && count > 0) {
            return count;
        }
    }
#elif defined(__linux__)
    cpu_set_t affinity;
    if (sched_getaffinity(0, sizeof affinity, &affinity) == 0) {
        std::vector<int> allowed;
        for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
            if (CPU_ISSET(cpu, &affinity)) {
                allowed.push_back(cpu);
            }
        }
        return count_performance_cores("/sys/devices", allowed);
    }
#endif
    return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

} // namespace kvseq
