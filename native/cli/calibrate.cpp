#include "cli/report.h"
#include "llama/binding.h"

#include <iostream>

namespace kvseq::cli {
namespace {

void print_results(const Json &report) {
    Json fields = report;
    fields.erase("results");
    fields.erase("linear");
    print_table(report.at("results"));
    std::cout << '\n';
    print_fields(fields);
}

void print_calibration(const Json &report) {
    if (report.contains("linear")) {
        std::cout << "The default predictor:\n";
        print_results(report.at("linear"));
        std::cout << "\nWith --predictor draft:\n";
    }
    print_results(report);
}

int report_on(const Arguments &arguments, const kvseq_options &options, decltype(&kvseq_calibrate) function) {
    arguments.require("model");
    arguments.require_words(0, "");
    capture_llama_log();
    catch_interrupts();
    Result result;
    {
        ProgressLine progress;
        check(function(&options, ProgressLine::update, &progress, result.out()));
    }
    print_report(arguments, result.report(), print_calibration);
    return 0;
}

} // namespace

int calibrate(const Arguments &arguments) { return report_on(arguments, arguments.options, kvseq_calibrate); }

int measure(const Arguments &arguments) {
    arguments.require("file");
    kvseq_options options = arguments.options;
    check(kvseq_options_set(&options, "text", arguments.value("file").c_str()));
    return report_on(arguments, options, kvseq_measure);
}

} // namespace kvseq::cli
