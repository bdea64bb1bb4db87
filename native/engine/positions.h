// The cache counts a sequence's tokens, and llama.cpp gives each a position. The two are the same number until an
// image under M-RoPE, whose tokens share a few positions and are told apart by x and y. This translates between them.
#pragma once

#include "state/cells.h"

namespace kvseq {

// An image or a piece of audio in a prompt, or one of the tiles into which the projector cuts it.
struct Medium {
    Tokens tokens;
    uint32_t n_positions = 0;       // how far it moves the text after it
    std::vector<state::Cell> cells; // one for each token, or none if they have consecutive positions, as text has
};

class Positions {
  public:
    // Those of text alone.
    Positions() = default;
    // Those of a prompt. Throws KVSEQ_ERR_ARGUMENT unless each of its media is among `known`, whole and at its place.
    Positions(const Tokens &prompt, const std::vector<Medium> &known);

    bool has_media() const { return !placed_.empty(); }
    std::vector<Medium> media() const;
    // How many of `tokens` come before any negative one that is not the prompt's own, of a medium that has a name.
    size_t count_named(const Tokens &tokens) const;

    // The most tokens, up to `n_tokens`, that split no medium.
    size_t whole(size_t n_tokens) const;
    // The position that follows those `whole()` tokens.
    int32_t next_position(size_t n_tokens) const;
    // One past the highest position among the first `n_tokens`.
    size_t end_position(size_t n_tokens) const;
    // How many tokens have a position below `position`.
    size_t count_before(size_t position) const;

    // Renumbers the cells of a state that llama.cpp saved as if all were text, which is the only form that the parser
    // reads. Throws KVSEQ_ERR_LLAMA if they are not the cells of consecutive tokens.
    void number_as_text(const Buffer<uint8_t> &state, const state::Layout &layout) const;
    // Gives llama.cpp's numbers to a built state's cells, of which the first is that of token `first`.
    void number_for_host(const Buffer<uint8_t> &state, const state::Layout &layout, size_t first) const;

  private:
    struct Placed {
        Medium medium;
        size_t first = 0; // token
        int32_t position = 0;

        size_t last() const { return first + medium.tokens.size(); }
    };

    const Placed *last_starting_by(size_t index) const;
    int32_t position_of(size_t index) const;
    state::Cell cell_of(size_t index, const state::Layout &layout) const;

    std::vector<Placed> placed_;
};

} // namespace kvseq
