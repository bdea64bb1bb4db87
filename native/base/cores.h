// Counts cores as llama.cpp does for its default of -t. Threads that work in lockstep gain nothing from a core's second
// hardware thread, and all of them must wait for one that runs on an efficiency core.
#pragma once

#include <filesystem>
#include <vector>

namespace kvseq {

// Returns how many physical performance cores this process may use. The result is at least 1.
int count_performance_cores();

// Counts the performance cores among the logical CPUs `allowed`, or all their cores if none is a performance core.
// `devices` is the folder in which Linux describes them: /sys/devices, except in tests.
int count_performance_cores(const std::filesystem::path &devices, const std::vector<int> &allowed);

} // namespace kvseq
