// Prints the reports of `kvseq cache` that need more than print_fields(). docs/cli.md lists their keys.
#pragma once

#include "base/json.h"

namespace kvseq::cli {

void print_fields_and_models(const Json &report);
void print_stats_report(const Json &report);
void print_log_report(const Json &report);
void print_list_report(const Json &report);
void print_why_report(const Json &report);
void print_verify_report(const Json &report);

} // namespace kvseq::cli
