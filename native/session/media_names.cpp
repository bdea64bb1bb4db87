#include "session/media_names.h"

#include "base/media.h"

namespace kvseq {
namespace {

constexpr size_t kMaxMediumTokens = 1 << 20;

std::vector<state::Cell> read_cells(const kvseq_medium &description) {
    constexpr size_t kNumbersPerToken = 3;
    std::vector<state::Cell> cells;
    for (size_t i = 0; description.positions && i < description.n_tokens; ++i) {
        const int32_t *numbers = description.positions + i * kNumbersPerToken;
        cells.push_back({numbers[0], numbers[1], numbers[2]});
    }
    return cells;
}

bool has_possible_positions(const Medium &medium) {
    const std::vector<state::Cell> &cells = medium.cells;
    if (cells.empty()) {
        return medium.n_positions == medium.tokens.size();
    }
    const auto is_earlier = [](const state::Cell &a, const state::Cell &b) { return a.position < b.position; };
    return std::is_sorted(cells.begin(), cells.end(), is_earlier) &&
           int64_t{cells.back().position} - cells.front().position < medium.n_positions;
}

} // namespace

Digest name_projector(const Digest &file, const std::string &settings) {
    Writer key;
    key.put(file);
    key.block(settings);
    return secure_digest(key.bytes);
}

Medium name_medium(const Digest &projector, const kvseq_medium &description) {
    if (!description.id || *description.id == '\0') {
        fail(KVSEQ_ERR_ARGUMENT, "the medium has no id");
    }
    if (description.n_tokens > kMaxMediumTokens || description.n_positions > description.n_tokens) {
        fail(KVSEQ_ERR_ARGUMENT, "the medium has over ", kMaxMediumTokens, " tokens, or more positions than tokens");
    }
    if (description.n_tokens < kNameTokens) {
        fail(KVSEQ_ERR_MODEL, "a medium of fewer than ", kNameTokens, " tokens is not cached");
    }
    Writer key;
    key.put(projector);
    key.varint(description.n_tokens);
    key.varint(description.n_positions);
    key.block(std::string(description.id));

    Medium medium;
    medium.tokens = medium_tokens(secure_digest(key.bytes), description.n_tokens);
    medium.n_positions = description.n_positions;
    medium.cells = read_cells(description);
    if (!has_possible_positions(medium)) {
        fail(KVSEQ_ERR_ARGUMENT, "the medium's positions fall, or are not the ", medium.n_positions, " that it takes");
    }
    return medium;
}

void require_restorable(const Medium &medium, const HostContext &context) {
    const StateFormat &format = context.engine->format();
    if (!format.attention) {
        return; // The state is stored as it is.
    }
    const bool can_place_cells = format.attention->extras != state::Extras::none && !format.window;
    if (context.facts.reads_cell_tokens || (!medium.cells.empty() && !can_place_cells)) {
        fail(KVSEQ_ERR_MODEL, "media are not cached with a model of this architecture: ", context.facts.architecture);
    }
}

} // namespace kvseq
