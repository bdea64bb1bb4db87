// Counts cores as llama.cpp does for its default of -t. Threads that work in lockstep gain nothing from a core's second
// hardware thread, and wait for any that runs on an efficiency core.
#pragma once

#include <filesystem>
#include <vector>

namespace kvseq {

// Those that this process may use; at least 1.
int count_performance_cores();

// The same on Linux, among the logical CPUs `allowed`. `devices` is /sys/devices.
int count_performance_cores(const std::filesystem::path &devices, const std::vector<int> &allowed);

} // namespace kvseq
