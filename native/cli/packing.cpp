// compress, decompress and inspect: a file in, and a file or a report out.
#include "cli/commands.h"
#include "cli/report.h"
#include "host/llama_api.h"

namespace kvseq::cli {
namespace {

// Runs `call` on the input's bytes, and names the file if they are at fault.
template <class Call> void with_input(const Arguments &arguments, const Call &call) {
    arguments.require_words(1, "the input file");
    const std::string &name = arguments.words[0];
    const Buffer<uint8_t> input = InputFile(name == "-" ? "/dev/stdin" : name).read_all();
    if (const kvseq_status status = call(input.data(), input.size())) {
        fail(status, status == KVSEQ_ERR_FORMAT ? name + ": " : "", kvseq_last_error());
    }
}

// A state can be made again from its .kvsq file, so only the .kvsq is worth the wait for a `durable` write.
int convert(const Arguments &arguments, decltype(&kvseq_compress) function, bool durable) {
    arguments.require("model");
    arguments.require("output");
    Result result;
    with_input(arguments,
               [&](const void *data, size_t size) { return function(&arguments.options, data, size, result.out()); });

    const Path target = arguments.value("output") == "-" ? "/dev/stdout" : arguments.value("output");
    std::error_code absent;
    catch_interrupts(); // so that no unfinished file is left
    if (is_present(target) && !std::filesystem::is_regular_file(target, absent)) {
        real_files().write(target, {result.view()}); // a pipe or a device cannot be replaced
    } else {
        real_files().replace(is_present(target) ? std::filesystem::canonical(target) : target, {result.view()},
                             durable);
    }
    return 0;
}

} // namespace

int compress(const Arguments &arguments) {
    host::capture_llama_log();
    return convert(arguments, kvseq_compress, true);
}

int decompress(const Arguments &arguments) {
    host::capture_llama_log();
    return convert(arguments, kvseq_decompress, false);
}

int inspect(const Arguments &arguments) {
    Result result;
    with_input(arguments, [&](const void *data, size_t size) { return kvseq_inspect(data, size, result.out()); });
    print_report(arguments, result.report(), print_fields);
    return 0;
}

} // namespace kvseq::cli
