#include "store/config.h"

#include <algorithm>
#include <chrono>
#include <system_error>

namespace kvseq::store {
namespace {

// A visit counts half as much after two days.
constexpr double kHalfLifeSeconds = 2 * 24 * 3600;

constexpr uint64_t kMaxDefaultCapBytes = uint64_t{20} << 30;
// A disk that has this much free is never taken to be full.
constexpr uint64_t kAmpleFreeBytes = uint64_t{1} << 30;

// This number in the index is the largest size that the store has had.
constexpr const char *kPeakUsageName = "most_held_bytes";

// If the system cannot tell, this returns the largest number.
uint64_t free_bytes(const Path &directory) {
    std::error_code ignored;
    return std::filesystem::space(directory, ignored).available;
}

} // namespace

double Config::seconds_since_epoch() {
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

Path Config::record(const Digest &id) const {
    const std::string name = id.hex() + ".rec";
    const bool is_first_release_only = is_present(first_folder() / name) && is_missing(folder() / name);
    return (is_first_release_only ? first_folder() : folder()) / name;
}

std::vector<Path> Config::list_files() const {
    std::vector<Path> paths = list_folder(folder());
    for (Path &path : list_folder(first_folder())) {
        paths.push_back(std::move(path));
    }
    return paths;
}

bool Config::is_first_index_newer() const { return modified_at(first_index()) > modified_at(index()); }

double Config::heat() const { return clock() / kHalfLifeSeconds; }

uint64_t Config::usage(Index &index) const {
    const uint64_t record_bytes = index.record_bytes();
    // The index's file keeps its old size until the commit, and either size may be the larger.
    const uint64_t index_bytes = std::max(index.own_bytes(), size_of(this->index()));
    const uint64_t folder_bytes = size_of(folder()) + size_of(first_folder());
    return record_bytes + index_bytes + folder_bytes;
}

uint64_t Config::capacity(Index &index) const {
    if (max_bytes > 0) {
        return max_bytes;
    }
    const uint64_t used = usage(index);
    // The terms are divided separately, because their sum could overflow.
    const uint64_t quarter_of_space = free_bytes(directory) / 4 + used / 4;
    const uint64_t peak_usage = index.byte_count(kPeakUsageName);
    return std::max({std::min(kMaxDefaultCapBytes, quarter_of_space), used, peak_usage});
}

void Config::update_peak_usage(Index &index, uint64_t cap) const {
    const double earlier_peak = index.number(kPeakUsageName);
    const double peak = std::max(earlier_peak, static_cast<double>(usage(index)));
    // A user who sets a lower cap lowers the peak too.
    index.set_number(kPeakUsageName, std::min(peak, static_cast<double>(cap)));
}

bool Config::is_disk_full(Index &index) const {
    if (max_bytes > 0) {
        return false;
    }
    // A store that keeps to its quarter leaves three times its size free. So less than twice its size is free only
    // after other files have grown.
    const uint64_t available = free_bytes(directory);
    return available < std::min(kAmpleFreeBytes, 2 * usage(index));
}

} // namespace kvseq::store
