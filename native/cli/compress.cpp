// `kvseq compress`, `decompress` and `inspect`: each reads one file, and writes a file or a report.
//
// These call statefile/ directly. Unlike a caller of kvseq.h, the command owns its input, so it can let the codec
// release the pages that it has finished with.
#include "base/error.h"
#include "base/files.h"
#include "base/pages.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/report.h"
#include "statefile/statefile.h"

#include <filesystem>
#include <iostream>
#include <new>

namespace kvseq::cli {
namespace {

// Reads the input file, and returns process(bytes). An error that the bytes caused gets the file's name.
template <class Process> auto process_input(const Arguments &arguments, const Process &process) {
    arguments.require_positionals(1, "the input file");
    const std::string &name = arguments.positionals().front();
    const Buffer<uint8_t> input = InputFile(name == "-" ? "/dev/stdin" : name).read_all();
    try {
        return process(input.view());
    } catch (const Error &error) {
        if (error.status() == KVSEQ_ERR_FORMAT) {
            fail(KVSEQ_ERR_FORMAT, name, ": ", error.what());
        }
        throw;
    } catch (const std::bad_alloc &) {
        fail(KVSEQ_ERR_MEMORY, "out of memory");
    }
}

// Writes the file that -o names. If `durable`, it waits until the content is on the disk.
void write_output(const Arguments &arguments, View content, bool durable) {
    const Path path = arguments.value("output");
    catch_interrupts(); // The write then finishes, and leaves no temporary file behind.

    std::error_code ignored;
    if (path == "-" || std::filesystem::equivalent(path, "/dev/stdout", ignored)) {
        // It is not opened anew, since the shell may have opened it to append. main() reports a failure.
        std::cout.write(reinterpret_cast<const char *>(content.data), static_cast<std::streamsize>(content.size));
    } else if (!is_present(path)) {
        real_files().replace(path, {content}, durable);
    } else if (std::filesystem::is_regular_file(path, ignored)) {
        // If the path is a symbolic link, its target is replaced and the link stays.
        real_files().replace(std::filesystem::canonical(path), {content}, durable);
    } else {
        // A pipe or a device cannot be replaced.
        real_files().write(path, {content});
    }
}

} // namespace

int compress_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require("output");
    const Bytes packed =
        process_input(arguments, [&](View input) { return compress(arguments.options(), input, release_pages); });
    write_output(arguments, packed, /*durable=*/true);
    return kExitSuccess;
}

int decompress_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require("output");
    const Buffer<uint8_t> state =
        process_input(arguments, [&](View input) { return decompress(arguments.options(), input, release_pages); });
    // The state can be made again from its .kvsq file, so it is not worth waiting for the disk.
    write_output(arguments, state.view(), /*durable=*/false);
    return kExitSuccess;
}

int inspect_command(const Arguments &arguments) {
    print_report(arguments, process_input(arguments, inspect), print_fields);
    return kExitSuccess;
}

} // namespace kvseq::cli
