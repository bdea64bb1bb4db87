#include "codec/common/profile_dims.h"
#include "fixtures/native/synthetic.h"

namespace kvseq::test {
namespace {

using namespace codec;

constexpr double kHighError = 0.055; // both steps are at most 0.15, and uniform rounding errs by 0.29 of one

struct Mode {
    Level level;
    bool calibrated;
};
constexpr Mode kModes[] = {{Level::lossless, false}, {Level::high, false}, {Level::high, true}};

// Appends chunks up to position `end`.
void extend(std::vector<EncodedChunk> &chunks, const Synthetic &source, uint32_t end, const EncodeParams &encode_params,
            int n_threads = 2) {
    Pool pool(n_threads);
    for (uint32_t begin = 0; (begin = chunks.empty() ? 0 : chunks.back().begin + chunks.back().count) < end;) {
        for (EncodedChunk &coded :
             encode(source.built.kv, source.tokens(), views_of(chunks), begin, end, encode_params, pool)) {
            chunks.push_back(std::move(coded));
        }
    }
}

std::vector<EncodedChunk> encode_all(const Synthetic &source, const EncodeParams &encode_params, int n_threads = 2) {
    std::vector<EncodedChunk> chunks;
    extend(chunks, source, source.layout.n_tokens, encode_params, n_threads);
    return chunks;
}

double coded_size(const std::vector<EncodedChunk> &chunks, size_t first = 0, size_t count = SIZE_MAX) {
    double sum = 0;
    for (size_t i = first; i < chunks.size() && i - first < count; ++i) {
        sum += static_cast<double>(chunks[i].payload.size());
    }
    return sum;
}

TEST(instruction_sets_threads_and_transposition_change_no_byte) {
    const Synthetic source(601), transposed(601, true);
    for (const Mode mode : kModes) {
        const EncodeParams encode_params = source.encode_params(mode.level, mode.calibrated);
        const std::vector<EncodedChunk> chunks = encode_all(source, encode_params);
        const state::Built decoded = source.decode(views_of(chunks), encode_params);
        const double error = distance(source.built.kv, decoded.kv, 0, 601);
        CHECK(mode.level == Level::lossless ? error == 0 : error > 0.01 && error < kHighError);
        CHECK(distance(source.built.kv, decoded.kv, 0, mode.calibrated ? 1 : 4) == 0);
        for (const Isa isa : all_isas()) {
            use_isa(isa);
            for (const int n_threads : {1, 5}) {
                const std::vector<EncodedChunk> again = encode_all(transposed, encode_params, n_threads);
                for (size_t i = 0; i < chunks.size(); ++i) {
                    CHECK(again.at(i).payload == chunks[i].payload);
                }
                CHECK(distance(decoded.kv, transposed.decode(views_of(chunks), encode_params, n_threads).kv, 0, 601) ==
                      0);
            }
        }
    }
}

TEST(appending_turns_adds_no_error_and_few_bytes) {
    const Synthetic source(1500);
    for (const bool calibrated : {false, true}) {
        const EncodeParams encode_params = source.encode_params(Level::high, calibrated);
        std::vector<EncodedChunk> chunks;
        extend(chunks, source, 300, encode_params);
        const state::Built early = source.decode(views_of(chunks), encode_params);
        for (const uint32_t end : {301, 512, 700, 1100, 1500}) {
            extend(chunks, source, end, encode_params);
        }
        const state::Built late = source.decode(views_of(chunks), encode_params);
        CHECK(distance(early.kv, late.kv, 0, 300) == 0 && distance(source.built.kv, late.kv, 300, 1500) < kHighError);
        CHECK(coded_size(chunks) < 1.05 * coded_size(encode_all(source, encode_params)));
    }
}

TEST(one_path_may_mix_every_method) {
    const Synthetic source(900);
    const EncodeParams calibrated = source.encode_params(Level::high, true);
    std::vector<EncodedChunk> chunks;
    uint32_t end = 0;
    for (const size_t mode : {1, 0, 2, 1, 2, 2}) {
        extend(chunks, source, end += 150, source.encode_params(kModes[mode].level, kModes[mode].calibrated));
    }
    const state::Built decoded = source.decode(views_of(chunks), calibrated);
    CHECK(distance(source.built.kv, decoded.kv, 150, 300) == 0 &&
          distance(source.built.kv, decoded.kv, 300, 900) < kHighError);
}

TEST(a_fork_survives_the_shortening_of_its_parent) {
    const Synthetic source(700);
    Pool pool(2);
    for (const Mode mode : kModes) {
        const EncodeParams encode_params = source.encode_params(mode.level, mode.calibrated);
        const std::vector<EncodedChunk> trunk = encode_all(source, encode_params);
        std::vector<ChunkView> path{trunk[0].view(), trunk[1].view()};
        path[1].used = 77;
        const std::vector<EncodedChunk> branch =
            encode(source.built.kv, source.tokens(), path, 333, 700, encode_params, pool);
        for (const EncodedChunk &coded : branch) {
            path.push_back(coded.view());
        }
        const state::Built before = source.decode(path, encode_params);
        CHECK(distance(source.built.kv, before.kv, 0, 700) < kHighError);

        const Bytes shorter = shorten(path[1]);
        CHECK(shorter.size() < trunk[1].payload.size() / 2);
        path[1] = {256, 77, 77, shorter};
        CHECK(distance(before.kv, source.decode(path, encode_params).kv, 0, 700) == 0);
    }
}

TEST(a_range_decodes_as_it_does_within_the_whole) {
    const Synthetic source(900);
    Pool pool(2);
    for (const Mode mode : kModes) {
        EncodeParams encode_params = source.encode_params(mode.level, mode.calibrated);
        encode_params.ends = {0, 400, 900};
        const std::vector<EncodedChunk> chunks = encode_all(source, encode_params);
        const state::Built range = state::build(source.layout.for_range(0, {}, 512, 900));
        decode(
            views_of(chunks), source.tokens(), range.kv, [&](const Digest &) { return encode_params.profile; }, pool);
        CHECK(distance(source.decode(views_of(chunks), encode_params).kv, range.kv, 512, 900) == 0);
        CHECK(!mode.calibrated ||
              distance(source.built.kv, range.kv, 898, 900) < 0.6 * distance(source.built.kv, range.kv, 600, 700));
    }
}

TEST(a_shifted_copy_is_a_small_delta) {
    const Synthetic source(800);
    Synthetic edited(790);
    Pool pool(2);
    Tokens &tokens = edited.layout.head.tokens;
    std::copy(source.tokens().begin() + 40, source.tokens().end(), tokens.begin() + 30);
    Geometry turned = source.geometry;
    detect_pairing(turned, source.built.kv, 0, 800, pool);
    move_positions(turned, source.built.kv, 40, edited.built.kv, 30, 760, pool);
    for (const bool calibrated : {false, true}) {
        EncodeParams encode_params = source.encode_params(Level::high, calibrated);
        const std::vector<EncodedChunk> first = encode_all(source, encode_params);
        encode_params.base =
            std::make_shared<const DeltaReference>(DeltaReference{source.tokens(), views_of(first), nullptr});
        const std::vector<EncodedChunk> delta = encode_all(edited, encode_params);
        CHECK(coded_size(delta) < 0.3 * coded_size(first));
        std::vector<ChunkView> pieces = views_of(delta);
        CHECK(status_of([&] { edited.decode(pieces, encode_params); }) == KVSEQ_ERR_FORMAT);
        for (ChunkView &piece : pieces) {
            piece.base = Payload::read(piece.payload).base_end ? encode_params.base : nullptr;
        }
        CHECK(distance(edited.built.kv, edited.decode(pieces, encode_params).kv, 0, 790) < kHighError);
    }
}

TEST(every_machine_writes_the_same_bytes) {
    Synthetic source(300);
    Random random(3);
    std::vector<uint16_t> row(source.layout.shape.tensors[0].width());
    for (size_t i = 0; i < 300 * source.layout.shape.tensors.size(); ++i) { // made without sin and cos, which may vary
        std::generate(row.begin(), row.end(), [&] { return 0x3800 + random() % 0x800; });
        source.built.kv.write(source.built.kv.all_of(i / 300), i % 300, 1, row.data(), 0);
    }
    Writer all;
    for (const Mode mode : kModes) {
        const EncodeParams encode_params = source.encode_params(mode.level, mode.calibrated);
        const std::vector<EncodedChunk> chunks = encode_all(source, encode_params);
        for (const EncodedChunk &chunk : chunks) {
            all.raw(chunk.payload);
        }
        all.raw(source.decode(views_of(chunks), encode_params).bytes.view());
    }
    if (const std::string found = digest(all.bytes).hex();
        found != "d8c732d161470b3e7fe27fc6f13998bb") { // as on x86-64
        fail(KVSEQ_ERR_INTERNAL, "the digest is ", found);
    }
}

TEST(outliers_are_never_clipped_and_nan_is_kept) {
    const Synthetic source(400);
    const state::Kv &kv = source.built.kv;
    // 40, 250, the largest finite value, infinity, and a NaN with a payload.
    const std::vector<uint16_t> planted{0x5100, 0x5bd0, 0xfbff, 0x7c00, 0xfd55};
    for (size_t i = 0; i < planted.size(); ++i) {
        for (const size_t tensor : {1, 5}) {
            kv.write({tensor, 10, 2}, 50 + 60 * i, 1, &planted[i], 0);
        }
    }
    for (const bool calibrated : {false, true}) {
        const EncodeParams encode_params = source.encode_params(Level::high, calibrated);
        const state::Built decoded = source.decode(views_of(encode_all(source, encode_params)), encode_params);
        for (size_t t = 0; t < 400; ++t) {
            CHECK(distance(kv, decoded.kv, t, t + 1) < 2 * kHighError); // false if a NaN has spread, or changed
        }
    }
}

TEST(sinks_are_exact_wherever_they_lie) {
    const Synthetic source(600);
    const state::Kv &kv = source.built.kv;
    const std::vector<size_t> sinks{1, 130, 301, 599};
    const std::vector<uint16_t> drained(kv.shape.tensors[0].width(), 0x2e66); // 0.1
    for (const size_t at : sinks) {
        for (const size_t values : {4, 5}) { // of the deeper layers
            kv.write(kv.all_of(values), at, 1, drained.data(), 0);
        }
    }
    kv.write(kv.all_of(5), 200, 1, drained.data(), 0); // one layer alone makes no sink
    for (const bool calibrated : {false, true}) {
        const EncodeParams encode_params = source.encode_params(Level::high, calibrated);
        for (const std::vector<uint32_t> &ends : {std::vector<uint32_t>{600}, {2, 301, 302, 600}}) {
            std::vector<EncodedChunk> chunks;
            for (const uint32_t end : ends) {
                extend(chunks, source, end, encode_params);
            }
            const state::Built decoded = source.decode(views_of(chunks), encode_params);
            for (size_t t = 0; t < 600; ++t) {
                const bool is_exact = t < (calibrated ? 1 : 4) || std::count(sinks.begin(), sinks.end(), t);
                CHECK((distance(kv, decoded.kv, t, t + 1) == 0) == is_exact);
            }
        }
    }
}

TEST(a_long_sequence_gets_finer_steps_than_calibration_measured) {
    const Synthetic source(3072, false, 2, 1);
    const EncodeParams encode_params = source.encode_params(Level::compact, true);
    const state::Built decoded = source.decode(views_of(encode_all(source, encode_params)), encode_params);
    CHECK(distance(source.built.kv, decoded.kv, 2048, 3072) < 0.9 * distance(source.built.kv, decoded.kv, 1024, 2048));
}

TEST(nothing_drifts_over_131072_positions) {
    constexpr uint32_t kLength = 131072, kWindow = kSegmentTokens;
    const Synthetic source(kLength, false, 2, 1);
    for (const bool calibrated : {false, true}) {
        const EncodeParams encode_params = source.encode_params(Level::high, calibrated);
        const std::vector<EncodedChunk> chunks = encode_all(source, encode_params);
        const state::Built decoded = source.decode(views_of(chunks), encode_params);
        // The second window, since the first starts with finer steps.
        const double early = distance(source.built.kv, decoded.kv, kWindow, 2 * kWindow);
        const double last = distance(source.built.kv, decoded.kv, kLength - kWindow, kLength);
        CHECK(early < kHighError && last < 1.02 * early);
        // Were RoPE undone less well late on, K would be harder to predict.
        CHECK(coded_size(chunks, chunks.size() - 16) < 1.01 * coded_size(chunks, 16, 16));
    }
}

TEST(a_profile_fits_its_budget) {
    struct Case {
        Geometry geometry;
        uint64_t n_weights, most_bytes;
    };
    for (const Case &model : {Case{{std::vector(30, Heads{3, 64, 64})}, 134'500'000, 14'400'000},
                              Case{{std::vector(32, Heads{5, 64, 64})}, 361'800'000, 38'600'000},
                              Case{{std::vector(32, Heads{8, 128, 128})}, 8'030'000'000, 150'000'000}}) {
        const ProfileDims dims = ProfileDims::for_model(model.geometry, model.n_weights);
        CHECK(dims.memory >= 128 && dims.profile_bytes(model.geometry) <= model.most_bytes);
    }
}

TEST(undoing_rope_saves_bytes) {
    const Synthetic source(512);
    EncodeParams encode_params = source.encode_params(Level::high, false);
    const double undone = coded_size(encode_all(source, encode_params));
    encode_params.geometry.frequencies.clear();
    CHECK(undone < 0.93 * coded_size(encode_all(source, encode_params)));
}

TEST(damaged_payloads_are_refused_or_decode_safely) {
    Random random(8);
    const Synthetic source(70, true, 2, 2);
    for (const Mode mode : kModes) {
        const EncodeParams encode_params = source.encode_params(mode.level, mode.calibrated);
        const EncodeParams reader = source.encode_params(Level::high, true);
        const Bytes sound = encode_all(source, encode_params)[0].payload;
        int refused = 0;
        for (int i = 0; i < 600; ++i) {
            Bytes payload = View(sound.data(), i % 4 ? sound.size() : random() % sound.size() + 1).copy();
            payload[random() % (i % 3 ? payload.size() : std::min<size_t>(payload.size(), 120))] ^= 1 << random() % 8;
            const kvseq_status status = status_of([&] { source.decode({{0, 70, 70, payload}}, reader, 1); });
            CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_FORMAT);
            refused += status != KVSEQ_OK;
        }
        CHECK(refused > 200);
    }
}

TEST(states_keep_their_layout_through_a_container) {
    Random random(9);
    Pool pool(2);
    const Synthetic source(37);
    for (int i = 0; i < 12; ++i) {
        state::Layout layout = source.layout;
        layout.head = i % 3 ? layout.head : state::Head::sequence_buffer(2);
        layout.n_streams = 1 + random() % 4;
        layout.stream = random() % layout.n_streams;
        layout.sequence = static_cast<int32_t>(layout.stream);
        layout.v_element = i % 2 * 2;
        layout.trailer = i % 4 ? Bytes() : Bytes{'S', 'C', 'K', 'P', 1, 2, 3};
        layout.extras = static_cast<state::Extras>(i / 2 % 3);
        layout.cell_tokens = layout.extras == state::Extras::none ? Tokens() : source.tokens();
        for (uint32_t t = 0; i > 5 && t < 37; ++t) {
            layout.cells.push_back(t * 5 % 37);
        }
        const state::Built built = state::build(layout);
        Bytes row(layout.shape.tensors[0].row_bytes * size_t{37});
        for (size_t tensor = 0; tensor < layout.shape.tensors.size(); ++tensor) {
            source.built.kv.read(built.kv.all_of(tensor), 0, 37, row.data(), row.size() / 37);
            built.kv.write(built.kv.all_of(tensor), 0, 37, row.data(), row.size() / 37);
        }
        const state::Parsed parsed = state::parse(built.bytes.view());
        CHECK(parsed.kv && distance(source.built.kv, *parsed.kv, 0, 37) == 0);
        const Bytes packed = pack(built.bytes.view(), parsed, {}, {}, pool);
        CHECK(unpack(Container::read(packed), nullptr, nullptr, pool).view().copy() == built.bytes.view().copy());
    }
}

TEST(a_lossless_container_holds_the_stores_chunks_and_reads_nothing_that_it_has_released) {
    for (const bool transposed : {false, true}) {
        for (const int n_threads : {1, 10}) { // one tensor at a time, and three
            Pool pool(n_threads);
            const Synthetic source(kSegmentTokens + 300, transposed, 2, 1);
            std::vector<EncodedChunk> chunks;
            extend(chunks, source, source.layout.n_tokens, {});
            const Bytes original = source.built.bytes.view().copy();
            const auto overwrite = [](View part) { std::fill_n(const_cast<uint8_t *>(part.data), part.size, 0xff); };
            const auto is_mostly_released = [](const Bytes &bytes) {
                return static_cast<size_t>(std::count(bytes.begin(), bytes.end(), 0xff)) > bytes.size() * 8 / 10;
            };

            const Bytes input = source.built.bytes.view().copy();
            const Bytes packed = pack(input, state::parse(input), {}, {}, pool, overwrite);
            CHECK(is_mostly_released(input));
            const Container container = Container::read(packed);
            CHECK(container.chunks.size() == chunks.size());
            for (size_t i = 0; i < chunks.size(); ++i) {
                CHECK(container.chunks[i].payload.copy() == chunks[i].payload);
            }
            CHECK(unpack(container, nullptr, nullptr, pool, nullptr, overwrite).view().copy() == original);
            CHECK(is_mostly_released(packed));
        }
    }
}

TEST(releasing_pages_spares_the_bytes_on_either_side) {
    const Buffer<uint8_t> bytes(size_t{1} << 20);
    std::fill_n(bytes.data(), bytes.size(), 1);
    release_pages({bytes.data(), 100});
    release_pages({&bytes[1], bytes.size() - 2});
    CHECK(bytes[0] == 1 && bytes[bytes.size() - 1] == 1);
}

TEST(no_container_is_written_that_could_not_be_read) {
    Pool pool(1);
    const Synthetic source(9, true, 1, 1);
    state::Layout layout = source.layout;
    layout.v_element = 4; // of f16
    const state::Built odd = state::build(layout);
    const state::Parsed parsed = state::parse(odd.bytes.view());
    CHECK(parsed.damaged && !parsed.kv);
    const Bytes packed = pack(odd.bytes.view(), parsed, {}, {}, pool);
    CHECK(unpack(Container::read(packed), nullptr, nullptr, pool).view().copy() == odd.bytes.view().copy());

    const View whole = source.built.bytes.view();
    state::Parsed endless = state::parse(whole);
    endless.layout.head.tokens.resize((size_t{1} << 22) + 1);
    CHECK(status_of([&] { pack(whole, endless, {}, {Level::replay}, pool); }) == KVSEQ_ERR_FORMAT);
}

TEST(every_truncation_of_a_state_or_a_container_is_noticed) {
    Pool pool(1);
    const Synthetic source(9, true, 1, 1);
    const View whole = source.built.bytes.view();
    for (size_t size = 0; size < whole.size; ++size) {
        const Bytes cut = View(whole.data, size).copy();
        CHECK(status_of([&] { require_sound(!state::parse(cut).cut_short, "cut short"); }) == KVSEQ_ERR_FORMAT);
    }
    const Bytes packed = pack(whole, state::parse(whole), {}, {}, pool);
    for (size_t at = 0; at < packed.size(); ++at) {
        Bytes flipped = packed;
        flipped[at] ^= 4;
        CHECK(status_of([&] { Container::read(flipped); }) == KVSEQ_ERR_FORMAT);
        CHECK(status_of([&] { Container::read(View(packed.data(), at).copy()); }) == KVSEQ_ERR_FORMAT);
    }
}

} // namespace
} // namespace kvseq::test
