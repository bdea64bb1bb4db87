// Run a target with a folder as its last argument. The seeds are written there first.
#include "fuzz.h"

#include "base/files.h"

#include <cstdio>
#include <cstdlib>

using namespace kvseq;

extern "C" int LLVMFuzzerInitialize(int *argc, char ***argv) {
    const Path folder = (*argv)[*argc - 1];
    for (const Bytes &seed : std::filesystem::is_directory(folder) ? test::seeds() : std::vector<Bytes>()) {
        test::consume(seed); // a seed that is refused would test nothing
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
