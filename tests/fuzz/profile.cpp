// Profiles: whatever is accepted must be safe to encode and decode with.
#include "fuzz.h"
#include "model/profile_file.h"

namespace kvseq::test {
namespace {

constexpr uint32_t kTokens = 12;

const Synthetic &source() {
    static const Synthetic made(kTokens, kSmallShape);
    return made;
}

} // namespace

std::vector<Bytes> seeds() {
    codec::Profile profile = *source().encode_params(Level::high, true).profile;
    profile.fidelity.high_step = 0.15F;
    const Bytes plain = write_profile(profile);
    profile.window = source().encode_params(Level::high, true).profile;
    codec::Profile first_version = *source().encode_params(Level::high, true, {/*version=*/1}).profile;
    first_version.fidelity = profile.fidelity;
    return {plain, write_profile(profile), write_profile(first_version)};
}

void consume(View given) {
    Bytes input = given.copy();
    constexpr size_t kIdBytes = 32;
    require_valid(input.size() > kIdBytes, "no room for an id");
    put(&input[input.size() - kIdBytes], std::array{digest({input.data(), input.size() - kIdBytes}), Digest()});
    codec::EncodeParams encode_params{Level::high, std::make_shared<const codec::Profile>(parse_profile(input))};
    encode_params.step = encode_params.profile->fidelity.high_step;
    Pool pool(1);
    source().decode(views_of(codec::encode(source().built.kv, source().tokens(), {}, 0, kTokens, encode_params, pool)),
                    encode_params, 1);
}

} // namespace kvseq::test
