#include "store/checkpoints.h"

#include "base/digest.h"
#include "base/error.h"
#include "store/index.h"
#include "store/record.h"
#include "store/transaction.h"

#include <algorithm>
#include <optional>
#include <vector>

namespace kvseq::store {
namespace {

// A branch of more chunks than this is not taken to be one answer. The limit bounds how many files a survey reads.
constexpr size_t kMaxAnswerChunks = 64;

// A part of the trie that leaves a path: the tokens of a chunk from position `begin` on, and all that hangs from those.
struct Branch {
    Digest chunk;
    uint32_t begin = 0;
};

struct BranchSurvey {
    bool is_replaced_answer = false;
    // These are all the branch's checkpoints if it is a replaced answer. Otherwise the survey stops once it has any.
    std::vector<Row> checkpoints;
};

struct PathCheckpoint {
    Row row;
    // True if another conversation forks from the path between this checkpoint and the next.
    bool is_fork_point = false;

    bool counts_against_budget() const { return !is_fork_point && !row.pinned; }
};

// Orders the children of a chunk by position. A checkpoint comes before the chunks that fork at the same position.
bool comes_earlier_on_path(const Row &a, const Row &b) {
    if (a.begin != b.begin) {
        return a.begin < b.begin;
    }
    return a.kind == Kind::checkpoint && b.kind != Kind::checkpoint;
}

// One run of thin_checkpoints().
class CheckpointThinner {
  public:
    CheckpointThinner(Transaction &change, const Match &match, const MessageBoundaries &turns)
        : change_(change), match_(match), turns_(turns) {}

    void run() {
        const std::vector<Link> &path = match_.path;
        for (size_t i = 0; i < path.size(); ++i) {
            const Digest next_on_path = i + 1 < path.size() ? path[i + 1].id : Digest();
            visit_link(path[i], next_on_path);
        }
        while (is_over_budget()) {
            const std::optional<size_t> victim = find_least_useful();
            if (!victim) {
                break;
            }
            change_.erase(kept_[*victim].row.id);
            kept_.erase(kept_.begin() + static_cast<ptrdiff_t>(*victim));
        }
    }

  private:
    // Collects the checkpoints on one link of the path, and visits the branches that leave it, in order of position.
    void visit_link(const Link &link, const Digest &next_on_path) {
        std::vector<Row> children = change_.index().children(link.id);
        std::sort(children.begin(), children.end(), comes_earlier_on_path);
        for (const Row &child : children) {
            if (child.begin > link.end) {
                // The path leaves this chunk early. The remainder of the chunk, with its children, is one branch.
                visit_branch(Branch{link.id, link.end});
                return;
            }
            if (child.kind == Kind::checkpoint) {
                kept_.push_back(PathCheckpoint{child});
            } else if (child.id != next_on_path) {
                visit_branch(Branch{child.id, child.begin});
            }
        }
    }

    // A replaced answer loses its checkpoints. Any other branch that has checkpoints is another conversation, and the
    // last checkpoint before it is where conversations that share this prefix start from.
    void visit_branch(const Branch &branch) {
        const BranchSurvey survey = survey_branch(branch);
        if (survey.is_replaced_answer) {
            for (const Row &row : survey.checkpoints) {
                if (!row.pinned) {
                    change_.erase(row.id);
                }
            }
        } else if (!survey.checkpoints.empty() && !kept_.empty()) {
            kept_.back().is_fork_point = true;
        }
    }

    BranchSurvey survey_branch(const Branch &branch) {
        BranchSurvey survey;
        // A branch in the right place counts as a replaced answer until one of its chunks shows that it is not.
        survey.is_replaced_answer =
            turns_.ends_message && branch.begin >= turns_.answer && branch.begin < match_.length();

        std::vector<Branch> pending{branch};
        size_t n_chunks = 0;
        while (!pending.empty()) {
            const Branch part = pending.back();
            pending.pop_back();
            ++n_chunks;

            bool has_child_chunk = false;
            for (const Row &child : change_.index().children(part.chunk, part.begin + 1)) {
                if (child.kind == Kind::checkpoint) {
                    survey.checkpoints.push_back(child);
                } else {
                    pending.push_back(Branch{child.id, child.begin});
                    has_child_chunk = true;
                }
            }
            if (survey.is_replaced_answer) {
                survey.is_replaced_answer = n_chunks <= kMaxAnswerChunks && is_within_answer(part, has_child_chunk);
            }
            if (!survey.is_replaced_answer && !survey.checkpoints.empty()) {
                break;
            }
        }
        return survey;
    }

    // Returns whether no message ends among one chunk's tokens on a branch. It returns false if the chunk cannot be
    // read, so that nothing is erased on a guess.
    bool is_within_answer(const Branch &part, bool has_child_chunk) const {
        Header header;
        try {
            header = read_header(change_.config().record(part.chunk));
        } catch (const Error &) {
            return false;
        }
        // The branch's very last token may end a message, since that is the end of the answer itself.
        const size_t end = has_child_chunk ? header.end() : header.end() - 1;
        for (size_t position = std::max(part.begin, header.begin); position < end; ++position) {
            if (turns_.ends_message(header.tokens[position - header.begin])) {
                return false;
            }
        }
        return true;
    }

    bool is_over_budget() const {
        size_t count = 0;
        uint64_t bytes = 0;
        for (const PathCheckpoint &kept : kept_) {
            if (kept.counts_against_budget()) {
                ++count;
                bytes += kept.row.bytes;
            }
        }
        return exceeds_checkpoint_budget(count, bytes);
    }

    // Returns the index in `kept_` of the checkpoint to erase next, or nothing if all must stay.
    std::optional<size_t> find_least_useful() const {
        std::optional<size_t> least_useful;
        for (size_t i = 0; i < kept_.size(); ++i) {
            if (may_erase(i) && (!least_useful || usefulness(i) < usefulness(*least_useful))) {
                least_useful = i;
            }
        }
        return least_useful;
    }

    bool may_erase(size_t i) const {
        const size_t n_later = kept_.size() - 1 - i;
        return i > 0 && kept_[i].counts_against_budget() &&
               !is_needed_by_next_turn(kept_[i].row.begin, n_later, turns_.last_user_end);
    }

    // Returns the gap that erasing a checkpoint would leave between its neighbours, relative to its distance from the
    // path's end. Erasing the lowest first leaves the checkpoints dense near the end, and ever sparser further back.
    double usefulness(size_t i) const {
        const uint32_t gap = kept_[i + 1].row.begin - kept_[i - 1].row.begin;
        const uint32_t distance_from_end = match_.length() - kept_[i].row.begin + 1;
        return static_cast<double>(gap) / distance_from_end;
    }

    Transaction &change_;
    const Match &match_;
    const MessageBoundaries &turns_;
    std::vector<PathCheckpoint> kept_; // the checkpoints on the path, in order of position
};

} // namespace

void thin_checkpoints(const Store &store, const Match &match, const MessageBoundaries &turns) {
    store.change([&](Transaction &change) { CheckpointThinner(change, match, turns).run(); });
}

} // namespace kvseq::store
