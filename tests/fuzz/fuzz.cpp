// libFuzzer's entry points, which every target shares. If a target's last argument is a folder, its seeds are written
// there before fuzzing starts.
#include "fuzz.h"

#include "base/files.h"

#include <filesystem>
#include <new>

using namespace kvseq;

extern "C" int LLVMFuzzerInitialize(int *argc, char ***argv) {
    const Path folder = (*argv)[*argc - 1];
    if (!std::filesystem::is_directory(folder)) {
        return 0;
    }
    for (const Bytes &seed : test::seeds()) {
        test::consume(seed); // A seed that is refused would test nothing, so it ends the program here.
        real_files().write(folder / digest(seed).hex(), {seed});
    }
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try {
        const kvseq_status status = test::status_of([&] { test::consume({data, size}); });
        CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_FORMAT);
    } catch (const std::bad_alloc &) { // NOLINT(bugprone-empty-catch): the API reports it as a status
    }
    return 0;
}
