// tests/golden was written on x86-64. These files need neither a profile nor ggml, so any build can decode them.
#include "base/files.h"
#include "fixtures/native/synthetic.h"

namespace kvseq::test {
namespace {

TEST(golden_files_decode_to_the_same_bits) {
    const Path folder = Path(__FILE__).parent_path().parent_path() / "golden" / "1";
    const std::string expected = InputFile(folder / "expected.json").read_all().view().text();
    Pool pool(2);
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        for (const char *name : {"lossless.kvsq", "q8_0.kvsq", "uncalibrated.kvsq"}) {
            const Buffer<uint8_t> file = InputFile(folder / name).read_all();
            const Digest found =
                digest(codec::unpack(codec::Container::read(file.view()), nullptr, nullptr, pool).view());
            CHECK(expected.find(join('"', name, "\": \"", found.hex())) != std::string::npos);
        }
    }
}

} // namespace
} // namespace kvseq::test
