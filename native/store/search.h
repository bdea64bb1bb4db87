// The search for the longest stored prefix of a prompt. Code outside store/ calls it through Store::match().
//
// A chunk forks exactly where its tokens leave its parent's. So each step down the trie is one lookup, by the parent,
// the position and the next token. A step has several candidates only where a prefix is stored more than once, as it is
// at several levels.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "store/config.h"
#include "store/index.h"
#include "store/match.h"

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace kvseq::store {

// A search takes no lock and changes nothing. It collects the faults that it meets, for its caller to deal with.
class PrefixSearch {
  public:
    // The search uses only the chunks that `is_usable` accepts. It borrows `config` and `tokens`.
    PrefixSearch(const Config &config, const Tokens &tokens, std::function<bool(const Row &)> is_usable)
        : config_(config), tokens_(tokens), is_usable_(std::move(is_usable)) {}

    // Returns the longest path under `root` that begins with `start` and that the tokens follow. Among paths of equal
    // length, it returns the one that ends at the best level. `start` may be empty.
    Match extend(Index &index, const Digest &root, const Match &start);

    // Returns the records that are missing or damaged, or that disagree with their rows.
    const std::vector<Digest> &suspects() const { return suspects_; }

    // Returns a message for each record that is unreadable or unsupported.
    const std::vector<std::string> &warnings() const { return warnings_; }

  private:
    std::optional<Link> follow(const Link &parent, const Row &row);
    std::optional<Header> try_read_header(const Digest &id);

    const Config &config_;
    const Tokens &tokens_;
    std::function<bool(const Row &)> is_usable_;

    bool met_unreadable_ = false;
    std::vector<Digest> suspects_;
    std::vector<std::string> warnings_;
};

} // namespace kvseq::store
