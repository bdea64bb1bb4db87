#include "options/parse.h"

#include "base/error.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

namespace kvseq {
namespace {

// Ignores the process's locale, which a host may have set to one with a decimal comma.
std::optional<double> to_number(const std::string &text) {
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    double value = 0;
    in >> value;
    if (in.fail() || !in.eof()) {
        return std::nullopt;
    }
    return value;
}

// Returns 0 if `spelling` is no unit of size.
double bytes_in_unit(const std::string &spelling) {
    std::string unit;
    for (const unsigned char letter : spelling) {
        if (letter != ' ') {
            unit += static_cast<char>(std::tolower(letter));
        }
    }
    if (unit.empty() || unit == "b") {
        return 1;
    }
    int power = 1;
    for (const std::string prefix : {"k", "m", "g", "t"}) {
        if (unit == prefix || unit == prefix + "b") {
            return std::pow(1000, power);
        }
        if (unit == prefix + "i" || unit == prefix + "ib") {
            return std::pow(1024, power);
        }
        ++power;
    }
    return 0;
}

std::optional<double> to_bytes(const std::string &size) {
    const size_t number_begin = std::min(size.find_first_not_of(' '), size.size());
    const size_t number_end = std::min(size.find_first_not_of("0123456789.", number_begin), size.size());
    const std::optional<double> number = to_number(size.substr(number_begin, number_end - number_begin));
    const double unit = bytes_in_unit(size.substr(number_end));
    if (!number || unit == 0) {
        return std::nullopt;
    }
    return *number * unit;
}

} // namespace

double parse_number(const std::string &what, const std::string &text, double min, double max) {
    const std::optional<double> value = to_number(text);
    if (!value || *value < min || *value > max) {
        fail(KVSEQ_ERR_ARGUMENT, what, " must be a number from ", min, " to ", max, ", not '", text, "'");
    }
    return *value;
}

int64_t parse_integer(const std::string &what, const std::string &text, int64_t min, int64_t max) {
    const std::optional<double> value = to_number(text);
    const bool is_whole = value && *value == std::floor(*value);
    if (!is_whole || *value < static_cast<double>(min) || *value > static_cast<double>(max)) {
        fail(KVSEQ_ERR_ARGUMENT, what, " must be a whole number from ", min, " to ", max, ", not '", text, "'");
    }
    return static_cast<int64_t>(*value);
}

Path parse_path(const std::string &what, const std::string &text) {
    if (text.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, what, " is an empty path");
    }
    return text;
}

std::optional<bool> parse_switch(const std::string &what, const std::string &text) {
    if (text == "on" || text == "1" || text == "true") {
        return true;
    }
    if (text == "off" || text == "0" || text == "false") {
        return false;
    }
    if (text != "auto") {
        fail(KVSEQ_ERR_ARGUMENT, what, " must be on, off or auto, not '", text, "'");
    }
    return std::nullopt;
}

uint64_t parse_size(const std::string &text) {
    constexpr double kMaxBytes = 1e18; // within int64_t
    const double bytes = to_bytes(text).value_or(0);
    if (bytes < 1 || bytes > kMaxBytes) {
        fail(KVSEQ_ERR_ARGUMENT, "'", text, "' is not a size: write one above zero, such as 500M, 20G or 1.5 GiB");
    }
    return std::llround(bytes);
}

bool is_zero_size(const std::string &text) { return to_bytes(text) == 0.0; }

std::string format_size(double bytes) {
    static constexpr std::array kUnits{" B", " kB", " MB", " GB", " TB"};
    constexpr double kRoundsToThousand = 999.95;
    size_t unit = 0;
    while (std::abs(bytes) >= kRoundsToThousand && unit + 1 < kUnits.size()) {
        bytes /= 1000;
        ++unit;
    }
    const int n_decimals = unit == 0 ? 0 : 1;
    return join(std::fixed, std::setprecision(n_decimals), bytes, kUnits[unit]);
}

std::string environment(const char *name) {
    const char *value = std::getenv(name);
    return value ? value : "";
}

} // namespace kvseq
