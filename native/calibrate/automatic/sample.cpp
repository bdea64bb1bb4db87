#include "calibrate/automatic/sample.h"

#include "base/media.h"
#include "calibrate/common/trial.h"
#include "store/inventory.h"

#include <algorithm>
#include <unordered_set>

namespace kvseq::calibrate {
namespace {

// The documents in a sample. More would give a slightly better rate, and take longer in proportion.
constexpr size_t kMinFitted = 4;
constexpr size_t kMaxFitted = 5;
constexpr size_t kMinHeldOutDocuments = 2;
constexpr size_t kMaxHeldOutDocuments = 3;
// One prompt gives no more than this many documents' worth, so that it cannot decide the fit.
constexpr size_t kMaxPassagesPerPrompt = 3;
// Prompts are looked at until they have this many times the text that can be used.
constexpr size_t kChoiceFactor = 2;

// A passage counts as new text if most runs of this many tokens in it have not occurred in the sample.
constexpr size_t kRunTokens = 8;
// A shorter one is mostly a chat template.
constexpr uint32_t kMinPassageTokens = 64;

uint32_t passage_tokens_per_document(uint32_t n_prefix) { return n_prefix + kNextTokens - codec::kSinkTokens; }

size_t count_passage_tokens(const std::vector<Passage> &passages) {
    size_t n_tokens = 0;
    for (const Passage &passage : passages) {
        n_tokens += passage.size();
    }
    return n_tokens;
}

// Cuts the chunks into paths that share none: from the leaf that was used last as far up as they go, and so on.
std::vector<Passage> disjoint_paths(std::vector<store::Row> chunks) {
    std::map<Digest, store::Row> unclaimed;
    std::set<Digest> parents;
    for (const store::Row &chunk : chunks) {
        unclaimed[chunk.id] = chunk;
        parents.insert(chunk.parent);
    }
    std::stable_sort(chunks.begin(), chunks.end(),
                     [](const store::Row &a, const store::Row &b) { return a.last_used > b.last_used; });
    std::vector<Passage> paths;
    for (const store::Row &leaf : chunks) {
        if (parents.count(leaf.id) > 0) {
            continue;
        }
        Passage &path = paths.emplace_back(Passage{leaf.id, leaf.begin, leaf.end});
        for (auto node = unclaimed.extract(leaf.id); node; node = unclaimed.extract(node.mapped().parent)) {
            path.first = node.mapped().begin;
        }
    }
    return paths;
}

// The text that has been taken so far.
class TakenText {
  public:
    // Takes the passage unless it mostly repeats itself, or what was taken before. Returns whether it did.
    bool take_if_new(const Tokens &tokens, const Passage &passage) {
        std::unordered_set<uint64_t> new_runs;
        for (size_t first = passage.first; first + kRunTokens <= passage.last; ++first) {
            const uint64_t run = checksum(View(&tokens[first], kRunTokens * sizeof(int32_t)));
            if (runs_.count(run) == 0) {
                new_runs.insert(run);
            }
        }
        if (2 * new_runs.size() < passage.size()) {
            return false;
        }
        runs_.merge(new_runs);
        tokens_.insert(tokens.begin() + passage.first, tokens.begin() + passage.last);
        return true;
    }

    size_t count_distinct_tokens() const { return tokens_.size(); }

  private:
    std::unordered_set<uint64_t> runs_;
    std::unordered_set<int32_t> tokens_;
};

// Returns the passages of new text in a path, none longer than a document.
std::vector<Passage> take_passages(const store::Store &store, const Passage &path, uint32_t max_size, TakenText &text) {
    std::vector<Passage> passages;
    Tokens tokens = store::tokens_of(store, store.path_to(path.chunk, path.last).path);
    tokens.resize(first_medium(tokens)); // The KV of what follows is not that of its text alone.
    uint32_t first = std::max<uint32_t>(path.first, codec::kSinkTokens);
    while (first + kMinPassageTokens <= tokens.size() && passages.size() < kMaxPassagesPerPrompt) {
        const Passage passage{path.chunk, first, std::min<uint32_t>(first + max_size, tokens.size())};
        if (text.take_if_new(tokens, passage)) {
            passages.push_back(passage);
        }
        first = passage.last;
    }
    return passages;
}

// Each document ends with the longest passage that is left, which its tail continues. The shortest ones fill it up.
std::vector<DocumentPlan> pack_documents(const std::vector<std::vector<Passage>> &prompts, uint32_t size,
                                         size_t max_documents) {
    // The prompts take turns, so that among passages of equal length each has its first chosen before any second.
    std::vector<Passage> left;
    for (size_t turn = 0; turn < kMaxPassagesPerPrompt; ++turn) {
        for (const std::vector<Passage> &passages : prompts) {
            if (turn < passages.size()) {
                left.push_back(passages[turn]);
            }
        }
    }
    std::stable_sort(left.begin(), left.end(), [](const Passage &a, const Passage &b) { return a.size() > b.size(); });

    std::vector<DocumentPlan> documents;
    while (documents.size() < max_documents && count_passage_tokens(left) >= size) {
        DocumentPlan &document = documents.emplace_back(1, left.front());
        left.erase(left.begin());
        while (count_passage_tokens(document) < size) {
            Passage &shortest = left.back();
            const uint32_t n_taken = std::min<uint32_t>(shortest.size(), size - count_passage_tokens(document));
            document.insert(document.end() - 1, {shortest.chunk, shortest.first, shortest.first + n_taken});
            shortest.first += n_taken;
            if (shortest.size() == 0) {
                left.pop_back();
            }
        }
    }
    return documents;
}

void write_documents(Writer &out, const std::vector<DocumentPlan> &documents) {
    out.varint(documents.size());
    for (const DocumentPlan &document : documents) {
        out.varint(document.size());
        out.raw(document);
    }
}

std::vector<DocumentPlan> read_documents(Reader &in) {
    std::vector<DocumentPlan> documents(in.varint(kMaxFitted));
    for (DocumentPlan &document : documents) {
        document = in.array<Passage>(in.varint());
    }
    return documents;
}

} // namespace

std::vector<Passage> Sample::all_passages() const {
    std::vector<Passage> passages;
    for (const std::vector<DocumentPlan> *documents : {&fitted, &held_out}) {
        for (const DocumentPlan &document : *documents) {
            passages.insert(passages.end(), document.begin(), document.end());
        }
    }
    return passages;
}

bool Sample::is_intact(const store::Store &store) const {
    const std::vector<Passage> passages = all_passages();
    return std::all_of(passages.begin(), passages.end(), [&](const Passage &passage) {
        const store::Match path = store.path_through(passage.chunk);
        const auto is_raw_or_outside = [&](const store::Link &link) {
            return link.is_raw || link.end <= passage.first || link.begin >= passage.last;
        };
        return path.length() >= passage.last && std::all_of(path.path.begin(), path.path.end(), is_raw_or_outside);
    });
}

Bytes Sample::write() const {
    Writer out;
    out.put(n_prefix);
    write_documents(out, fitted);
    write_documents(out, held_out);
    return std::move(out.bytes);
}

Sample Sample::read(View bytes) {
    Reader in(bytes);
    Sample sample;
    sample.n_prefix = in.get<uint32_t>();
    sample.fitted = read_documents(in);
    sample.held_out = read_documents(in);
    return sample;
}

size_t min_sample_tokens(uint32_t n_prefix) {
    return (kMinFitted + kMinHeldOutDocuments) * passage_tokens_per_document(n_prefix);
}

std::optional<Sample> choose_sample(const store::Store &store, const std::vector<store::Row> &raw_chunks,
                                    uint32_t n_prefix, size_t min_distinct_tokens) {
    const uint32_t size = passage_tokens_per_document(n_prefix);
    TakenText text;
    std::vector<std::vector<Passage>> prompts;
    size_t n_taken = 0;
    for (const Passage &path : disjoint_paths(raw_chunks)) {
        if (n_taken < kChoiceFactor * (kMaxFitted + kMaxHeldOutDocuments) * size) {
            n_taken += count_passage_tokens(prompts.emplace_back(take_passages(store, path, size, text)));
        }
    }

    // A third of the text is held out. The longest prompts are dealt first, so that the shares come out even.
    std::stable_sort(prompts.begin(), prompts.end(),
                     [](const auto &a, const auto &b) { return count_passage_tokens(a) > count_passage_tokens(b); });
    std::vector<std::vector<Passage>> fitted;
    std::vector<std::vector<Passage>> held_out;
    size_t n_fitted = 0;
    size_t n_held_out = 0;
    for (const std::vector<Passage> &passages : prompts) {
        const bool is_held_out = 2 * n_held_out < n_fitted;
        (is_held_out ? held_out : fitted).push_back(passages);
        (is_held_out ? n_held_out : n_fitted) += count_passage_tokens(passages);
    }

    Sample sample{n_prefix, pack_documents(fitted, size, kMaxFitted),
                  pack_documents(held_out, size, kMaxHeldOutDocuments)};
    const bool is_enough = sample.fitted.size() >= kMinFitted && sample.held_out.size() >= kMinHeldOutDocuments;
    if (!is_enough || text.count_distinct_tokens() < min_distinct_tokens) {
        return std::nullopt;
    }
    return sample;
}

} // namespace kvseq::calibrate
