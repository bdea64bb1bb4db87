#include "cli/report.h"

#include "base/error.h"
#include "base/utf8.h"
#include "options/parse.h"

#include <algorithm>
#include <ctime>
#include <iomanip>
#include <iostream>
#include <vector>

namespace kvseq::cli {
namespace {

constexpr size_t kColumnGap = 2;

std::string label_for(std::string key) {
    std::replace(key.begin(), key.end(), '_', ' ');
    return key;
}

// Pads text that is at most `width` long, up to the start of the next column.
std::string pad_to_next_column(std::string text, size_t width) {
    text.resize(width + kColumnGap, ' ');
    return text;
}

// Pads all lines of a table alike, so that another column can be appended.
void start_next_column(std::vector<std::string> &lines) {
    size_t width = 0;
    for (const std::string &line : lines) {
        width = std::max(width, line.size());
    }
    if (width == 0) {
        return; // This is the first column.
    }
    for (std::string &line : lines) {
        line = pad_to_next_column(line, width);
    }
}

std::string format_local_time(std::time_t time, const char *format) {
    std::tm local{};
    if (!localtime_r(&time, &local)) {
        return "-";
    }
    return join(std::put_time(&local, format));
}

int decimals_for(const std::string &key) {
    if (key.find("kl") != std::string::npos) {
        return 4;
    }
    if (key == "visits" || key == "speedup" || key == "bits_per_token") {
        return 1;
    }
    return 3;
}

} // namespace

void print_report(const Arguments &arguments, const Json &report, ReportPrinter print) {
    if (arguments.has("json")) {
        std::cout << dump(report) << '\n';
    } else {
        print(report);
    }
}

void print_fields(const Json &object) {
    size_t key_width = 0;
    for (const auto &field : object.items()) {
        key_width = std::max(key_width, field.key().size());
    }
    for (const auto &field : object.items()) {
        const std::string label = pad_to_next_column(label_for(field.key()), key_width);
        std::cout << label << format_field(field.key(), field.value()) << '\n';
    }
}

void print_table(const Json &rows) {
    std::vector<std::string> lines(1 + rows.size()); // The first line is the heading.
    for (const auto &column : rows.at(0).items()) {
        const std::string &key = column.key();
        start_next_column(lines);
        lines[0] += label_for(key);
        for (size_t row = 0; row < rows.size(); ++row) {
            lines[1 + row] += format_field(key, rows[row].value(key, Json()));
        }
    }
    for (const std::string &line : lines) {
        std::cout << line << '\n';
    }
}

std::string format_field(const std::string &key, const Json &value) {
    if (value.is_null()) {
        return "-";
    }
    if (value.is_boolean()) {
        return value.get<bool>() ? "yes" : "no";
    }
    if (value.is_number() && key.find("bytes") != std::string::npos) {
        return format_size(value.get<double>());
    }
    if (key == "last_used") {
        return format_local_time(value.get<std::time_t>(), "%Y-%m-%d %H:%M");
    }
    if (key == "time") {
        return format_local_time(value.get<std::time_t>(), "%Y-%m-%d %H:%M:%S");
    }
    if (key == "token_hit_rate") {
        return join(std::fixed, std::setprecision(1), 100 * value.get<double>(), "%");
    }
    if (value.is_number_float()) {
        return join(std::fixed, std::setprecision(decimals_for(key)), value.get<double>());
    }
    if (value.is_string()) {
        return printable(value.get<std::string>());
    }
    return printable(dump(value));
}

} // namespace kvseq::cli
