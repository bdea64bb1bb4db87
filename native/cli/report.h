// Prints the JSON reports of kvseq.h for people to read. All text in a report goes through printable(), since other
// users may have stored it.
#pragma once

#include "base/json.h"
#include "cli/arguments.h"

#include <string>

namespace kvseq::cli {

using ReportPrinter = void (*)(const Json &report);

// Prints the report as one line of JSON if --json was given, and otherwise with `print`.
void print_report(const Arguments &arguments, const Json &report, ReportPrinter print);

// Prints one line for each field of an object.
void print_fields(const Json &object);

// Prints an array of objects as a table. The array must not be empty: its first object's keys are the columns.
void print_table(const Json &rows);

// Formats a value as its key suggests: for example, bytes with a unit, and a time as a date.
std::string format_field(const std::string &key, const Json &value);

} // namespace kvseq::cli
