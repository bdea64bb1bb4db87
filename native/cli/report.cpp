#include "cli/report.h"

#include "base/log.h"
#include "options/parse.h"

#include <iomanip>
#include <iostream>
#include <unistd.h>

namespace kvseq::cli {
namespace {

std::string label(std::string key) {
    std::replace(key.begin(), key.end(), '_', ' ');
    return key;
}

std::string padded(const std::string &text, size_t width) {
    return text + std::string(width - std::min(width, text.size()) + 2, ' ');
}

} // namespace

void print_report(const Arguments &arguments, const Json &report, void (*print)(const Json &)) {
    if (arguments.has("json")) {
        std::cout << dump(report) << '\n';
    } else {
        print(report);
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
        const auto seconds = value.get<time_t>();
        std::tm local{};
        return localtime_r(&seconds, &local) ? join(std::put_time(&local, "%Y-%m-%d %H:%M")) : "-";
    }
    if (value.is_number_float()) {
        const bool fine = key.find("kl") != std::string::npos,
                   coarse = key == "visits" || key == "speedup" || key == "bits_per_token";
        return join(std::fixed, std::setprecision(fine ? 4 : coarse ? 1 : 3), value.get<double>());
    }
    return printable(value.is_string() ? value.get<std::string>() : dump(value));
}

void print_fields(const Json &object) {
    size_t width = 0;
    for (const auto &field : object.items()) {
        width = std::max(width, field.key().size());
    }
    for (const auto &field : object.items()) {
        std::cout << padded(label(field.key()), width) << format_field(field.key(), field.value()) << '\n';
    }
}

void print_table(const Json &rows) {
    std::vector<std::string> lines(rows.size() + 1);
    for (const auto &column : rows.at(0).items()) {
        size_t width = 0;
        for (const std::string &line : lines) {
            width = std::max(width, line.size());
        }
        for (size_t i = 0; i < lines.size(); ++i) {
            lines[i] = (width ? padded(lines[i], width) : "") +
                       (i ? format_field(column.key(), rows[i - 1].value(column.key(), Json())) : label(column.key()));
        }
    }
    for (const std::string &line : lines) {
        std::cout << line << '\n';
    }
}

ProgressLine::~ProgressLine() {
    if (isatty(STDERR_FILENO) && !phase_.empty()) {
        std::cerr << '\n';
    }
}

int ProgressLine::update(const char *phase, double fraction, void *self) {
    ProgressLine &line = *static_cast<ProgressLine *>(self);
    const bool terminal = isatty(STDERR_FILENO);
    const double now = line.clock_.seconds();
    if (line.first_fraction_ < 0) { // a resumed job starts part of the way
        line.first_fraction_ = fraction;
        line.first_seconds_ = now;
    }
    if (line.phase_ != phase || now - line.shown_at_ >= (terminal ? 0.5 : 15)) {
        line.phase_ = phase;
        line.shown_at_ = now;
        std::string text = join(std::setw(3), static_cast<int>(100 * fraction), "% ", phase);
        if (const double done = fraction - line.first_fraction_; done > 0.005) {
            const auto left = static_cast<long>((now - line.first_seconds_) * (1 - fraction) / done);
            text += join(", about ", left / 60, " min ", left % 60, " s left");
        }
        std::cerr << (terminal ? "\r\x1b[K" + text : text + "\n");
    }
    return !interrupted();
}

} // namespace kvseq::cli
