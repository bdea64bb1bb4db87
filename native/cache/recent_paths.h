// The paths through the trie that were matched last. A chat's next turn goes on from one of them, so its lookup costs
// no more for the number of turns before it.
#pragma once

#include "store/store.h"

#include <list>

namespace kvseq {

// Threads may share one.
class RecentPaths {
  public:
    // A start for Store::match(). A search that goes on from it overlooks any other stored copy of the same prefix.
    // So it is empty unless it saves many steps, and leaves few tokens that such a copy could add.
    store::Match start_for(const Digest &root, Level worst, const Tokens &tokens);
    void remember(const Digest &root, Level worst, const Tokens &tokens, const store::Match &match);

  private:
    struct Entry {
        Digest root;
        Level worst;
        Tokens tokens;
        store::Match match;
    };

    std::mutex mutex_;
    std::list<Entry> entries_; // the last remembered first
};

} // namespace kvseq
