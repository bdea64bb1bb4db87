// Reports for people. All text in them goes through printable(), since much of it was stored by others.
#pragma once

#include "base/threads.h"
#include "cli/commands.h"

namespace kvseq::cli {

// As JSON if --json was given, and otherwise by `print`.
void print_report(const Arguments &arguments, const Json &report, void (*print)(const Json &));

// One line for each field.
void print_fields(const Json &object);
// One line for each object of an array, under their keys.
void print_table(const Json &rows);

// A value as its key suggests: sizes in units, times as dates.
std::string format_field(const std::string &key, const Json &value);

// A kvseq_progress_fn that shows the time left on stderr, and stops at an interrupt.
class ProgressLine {
  public:
    ~ProgressLine();
    static int update(const char *phase, double fraction, void *self);

  private:
    Stopwatch clock_;
    double first_fraction_ = -1, first_seconds_ = 0, shown_at_ = 0;
    std::string phase_;
};

} // namespace kvseq::cli
