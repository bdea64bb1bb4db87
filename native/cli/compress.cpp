// `kvseq compress`, `decompress` and `inspect`: each reads one file, and writes a file or a report.
//
// These call statefile/ directly. Unlike a caller of kvseq.h, the command owns its input, so it can let the codec
// release the pages that it has finished with.
#include "base/error.h"
#include "base/files.h"
#include "base/pages.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/mapped_output.h"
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

bool is_standard_output(const Path &path) {
    std::error_code ignored;
    return path == "-" || std::filesystem::equivalent(path, "/dev/stdout", ignored);
}

// Returns the file that the output replaces. If the path is a symbolic link, that is its target, so the link stays.
// A pipe or a device cannot be replaced.
std::optional<Path> file_to_replace(const Path &path) {
    std::error_code ignored;
    if (is_standard_output(path)) {
        return std::nullopt;
    }
    if (!is_present(path)) {
        return path;
    }
    if (std::filesystem::is_regular_file(path, ignored)) {
        return std::filesystem::canonical(path);
    }
    return std::nullopt;
}

// If `durable`, this waits until the content is on the disk.
void write_output(const Path &path, View content, bool durable) {
    if (const std::optional<Path> file = file_to_replace(path)) {
        real_files().replace(*file, {content}, durable);
    } else if (is_standard_output(path)) {
        // It is not opened anew, since the shell may have opened it to append. main() reports a failure.
        std::cout.write(reinterpret_cast<const char *>(content.data), static_cast<std::streamsize>(content.size));
    } else {
        real_files().write(path, {content});
    }
}

} // namespace

int compress_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require("output");
    const Bytes packed =
        process_input(arguments, [&](View input) { return compress(arguments.options(), input, release_pages); });
    catch_interrupts(); // The write then finishes, and leaves no temporary file behind.
    write_output(arguments.value("output"), packed, /*durable=*/true);
    return kExitSuccess;
}

int decompress_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require("output");
    const Path path = arguments.value("output");
    std::optional<MappedOutput> mapped;
    Allocator allocate;
    if (const std::optional<Path> file = file_to_replace(path)) {
        allocate = [&output = mapped.emplace(*file)](size_t size) { return output.allocate(size); };
    }
    const Buffer<uint8_t> state = process_input(
        arguments, [&](View input) { return decompress(arguments.options(), input, release_pages, allocate); });

    catch_interrupts();
    if (!mapped || !mapped->commit()) {
        // The state can be made again from its .kvsq file, so it is not worth waiting for the disk.
        write_output(path, state.view(), /*durable=*/false);
    }
    return kExitSuccess;
}

int inspect_command(const Arguments &arguments) {
    print_report(arguments, process_input(arguments, inspect), print_fields);
    return kExitSuccess;
}

} // namespace kvseq::cli
