// `kvseq calibrate` and `kvseq measure`: two long jobs that show their progress, and print reports of the same form.
#include "cli/c_api.h"
#include "cli/commands.h"
#include "cli/progress_line.h"
#include "cli/report.h"

#include <iostream>

namespace kvseq::cli {
namespace {

// Prints the table of results for one predictor, and then the report's other fields.
void print_predictor_results(const Json &report) {
    print_table(report.at("results"));
    std::cout << '\n';
    Json other_fields = report;
    other_fields.erase("results");
    other_fields.erase("linear");
    print_fields(other_fields);
}

// Calibrating with a draft model fits two predictors. The report is then the draft predictor's, and holds the default
// predictor's under "linear".
void print_calibration_report(const Json &report) {
    if (report.contains("linear")) {
        std::cout << "The default predictor:\n";
        print_predictor_results(report.at("linear"));
        std::cout << "\nWith --predictor draft:\n";
    }
    print_predictor_results(report);
}

int run_calibration_job(LongJob job, const Arguments &arguments, const kvseq_options &options) {
    arguments.require("model");
    arguments.require_no_positionals();
    print_report(arguments, run_with_progress(job, options), print_calibration_report);
    return kExitSuccess;
}

} // namespace

int calibrate_command(const Arguments &arguments) {
    return run_calibration_job(kvseq_calibrate, arguments, arguments.options());
}

int measure_command(const Arguments &arguments) {
    arguments.require("file");
    kvseq_options options = arguments.options();
    check(kvseq_options_set(&options, "text", arguments.value("file").c_str()));
    return run_calibration_job(kvseq_measure, arguments, options);
}

} // namespace kvseq::cli
