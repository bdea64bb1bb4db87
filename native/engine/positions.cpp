#include "engine/positions.h"

#include "base/media.h"

#include <numeric>

namespace kvseq {
namespace {

bool holds_at(const Tokens &tokens, size_t first, const Tokens &part) {
    return first + part.size() <= tokens.size() && std::equal(part.begin(), part.end(), &tokens[first]);
}

// llama.cpp's causal order.
auto order_of(const state::Cell &cell) { return std::tie(cell.position, cell.y, cell.x); }

std::vector<size_t> in_causal_order(const std::vector<state::Cell> &cells) {
    std::vector<size_t> order(cells.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t a, size_t b) { return order_of(cells[a]) < order_of(cells[b]); });
    return order;
}

state::Cell text_cell(int32_t position, const state::Layout &layout) {
    const int32_t x_and_y = layout.extras == state::Extras::position_and_token ? position : 0;
    return {position, x_and_y, x_and_y};
}

} // namespace

Positions::Positions(const Tokens &prompt, const std::vector<Medium> &known) {
    for (size_t index = first_medium(prompt); index < prompt.size(); ++index) {
        if (!starts_medium(prompt[index])) {
            continue;
        }
        const int32_t position = next_position(index);
        const auto found = std::find_if(known.rbegin(), known.rend(), [&](const Medium &medium) {
            return holds_at(prompt, index, medium.tokens) &&
                   (medium.cells.empty() || medium.cells.front().position == position);
        });
        if (found == known.rend()) {
            fail(KVSEQ_ERR_ARGUMENT, "the medium at token ", index, " is cut short, or was not added at position ",
                 position);
        }
        placed_.push_back({*found, index, position});
    }
}

std::vector<Medium> Positions::media() const {
    std::vector<Medium> media;
    for (const Placed &placed : placed_) {
        media.push_back(placed.medium);
    }
    return media;
}

size_t Positions::count_named(const Tokens &tokens) const {
    size_t index = 0;
    while (index < tokens.size()) {
        const Placed *placed = last_starting_by(index);
        if (placed && placed->first == index && holds_at(tokens, index, placed->medium.tokens)) {
            index = placed->last();
        } else if (is_media(tokens[index])) {
            break;
        } else {
            ++index;
        }
    }
    return index;
}

const Positions::Placed *Positions::last_starting_by(size_t index) const {
    const auto after = std::partition_point(placed_.begin(), placed_.end(),
                                            [&](const Placed &placed) { return placed.first <= index; });
    return after == placed_.begin() ? nullptr : &*std::prev(after);
}

int32_t Positions::position_of(size_t index) const {
    const Placed *placed = last_starting_by(index);
    if (!placed) {
        return static_cast<int32_t>(index);
    }
    if (index >= placed->last()) {
        return placed->position + static_cast<int32_t>(placed->medium.n_positions + index - placed->last());
    }
    const size_t offset = index - placed->first;
    const std::vector<state::Cell> &cells = placed->medium.cells;
    return cells.empty() ? placed->position + static_cast<int32_t>(offset) : cells[offset].position;
}

state::Cell Positions::cell_of(size_t index, const state::Layout &layout) const {
    const Placed *placed = last_starting_by(index);
    if (placed && index < placed->last() && !placed->medium.cells.empty()) {
        return placed->medium.cells[index - placed->first];
    }
    return text_cell(position_of(index), layout);
}

size_t Positions::whole(size_t n_tokens) const {
    const Placed *placed = last_starting_by(n_tokens);
    return placed && n_tokens < placed->last() ? placed->first : n_tokens;
}

int32_t Positions::next_position(size_t n_tokens) const { return position_of(whole(n_tokens)); }

size_t Positions::end_position(size_t n_tokens) const { return n_tokens == 0 ? 0 : position_of(n_tokens - 1) + 1; }

size_t Positions::count_before(size_t position) const {
    // Positions never fall, and each token after the last medium has a new one.
    size_t low = 0;
    size_t high = position + (placed_.empty() ? 0 : placed_.back().last());
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (static_cast<size_t>(position_of(middle)) < position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

void Positions::number_as_text(const Buffer<uint8_t> &state, const state::Layout &layout) const {
    if (placed_.empty() || layout.extras == state::Extras::none) {
        return;
    }
    state::change_cells(state, layout, [&](std::vector<state::Cell> &cells) {
        const std::vector<size_t> saved_order = in_causal_order(cells);
        const size_t first = cells.empty() ? 0 : count_before(cells[saved_order.front()].position);
        std::vector<state::Cell> expected;
        for (size_t i = 0; i < cells.size(); ++i) {
            expected.push_back(cell_of(first + i, layout));
        }
        const std::vector<size_t> expected_order = in_causal_order(expected);
        for (size_t rank = 0; rank < cells.size(); ++rank) {
            state::Cell &cell = cells[saved_order[rank]];
            if (order_of(cell) != order_of(expected[expected_order[rank]])) {
                fail(KVSEQ_ERR_LLAMA, "the sequence's positions are not those of its prompt");
            }
            cell = text_cell(static_cast<int32_t>(first + expected_order[rank]), layout);
        }
    });
}

void Positions::number_for_host(const Buffer<uint8_t> &state, const state::Layout &layout, size_t first) const {
    if (placed_.empty() || layout.extras == state::Extras::none) {
        return;
    }
    state::change_cells(state, layout, [&](std::vector<state::Cell> &cells) {
        for (size_t i = 0; i < cells.size(); ++i) {
            const int32_t token = cells[i].token;
            cells[i] = cell_of(first + i, layout);
            cells[i].token = is_media(token) ? state::kNoCellToken : token;
        }
    });
}

} // namespace kvseq
