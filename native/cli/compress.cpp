// compress, decompress and inspect: a file in, and a file or a report out.
#include "cli/commands.h"
#include "cli/report.h"
#include "llama/binding.h"
#include "statefile/statefile.h"

namespace kvseq::cli {
namespace {

// Returns what `call` makes of the input's bytes, and names the file if they are at fault.
template <class Call> auto with_input(const Arguments &arguments, const Call &call) {
    arguments.require_words(1, "the input file");
    const std::string &name = arguments.words[0];
    const Buffer<uint8_t> input = InputFile(name == "-" ? "/dev/stdin" : name).read_all();
    try {
        return call(input.view());
    } catch (const Error &error) {
        fail(error.status(), error.status() == KVSEQ_ERR_FORMAT ? name + ": " : "", error.what());
    } catch (const std::bad_alloc &) {
        fail(KVSEQ_ERR_MEMORY, "out of memory");
    }
}

// Unlike a caller of kvseq.h, the command owns its input, so `function` may free the pages that it has read.
template <class Function> auto convert(const Arguments &arguments, const Function &function) {
    arguments.require("model");
    arguments.require("output");
    capture_llama_log();
    return with_input(arguments, [&](View input) { return function(arguments.options, input, release_pages); });
}

// A state can be made again from its .kvsq file, so only the .kvsq is worth the wait for a `durable` write.
void write_output(const Arguments &arguments, View content, bool durable) {
    const Path target = arguments.value("output") == "-" ? "/dev/stdout" : arguments.value("output");
    std::error_code absent;
    catch_interrupts(); // so that no unfinished file is left
    if (is_present(target) && !std::filesystem::is_regular_file(target, absent)) {
        real_files().write(target, {content}); // a pipe or a device cannot be replaced
    } else {
        real_files().replace(is_present(target) ? std::filesystem::canonical(target) : target, {content}, durable);
    }
}

} // namespace

int compress(const Arguments &arguments) {
    write_output(arguments, convert(arguments, kvseq::compress), true);
    return 0;
}

int decompress(const Arguments &arguments) {
    write_output(arguments, convert(arguments, kvseq::decompress).view(), false);
    return 0;
}

int inspect(const Arguments &arguments) {
    print_report(arguments, with_input(arguments, kvseq::inspect), print_fields);
    return 0;
}

} // namespace kvseq::cli
