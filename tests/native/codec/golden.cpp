// tests/golden was written on x86-64. These files need neither a profile nor ggml, so any build can decode them.
#include "base/files.h"
#include "codec/container.h"
#include "fixtures/native/check.h"

namespace kvseq::test {
namespace {

TEST(golden_files_decode_to_the_same_bits) {
    const Path folder = "tests/golden/1"; // the tests run from the project's root
    const std::string expected_json = InputFile(folder / "expected.json").read_all().view().text();
    Pool pool(2);
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        for (const char *name : {"lossless.kvsq", "q8_0.kvsq", "uncalibrated.kvsq"}) {
            const Buffer<uint8_t> file = InputFile(folder / name).read_all();
            const Buffer<uint8_t> decoded =
                codec::unpack(codec::Container::read(file.view()), /*profiles=*/nullptr, /*converter=*/nullptr, pool);
            const std::string json_entry = join('"', name, "\": \"", digest(decoded.view()).hex());
            CHECK(expected_json.find(json_entry) != std::string::npos);
        }
    }
}

} // namespace
} // namespace kvseq::test
