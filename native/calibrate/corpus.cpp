#include "calibrate/corpus.h"

#include "base/threads.h"
#include "base/utf8.h"
#include "calibrate/algebra/softmax.h"
#include "calibrate/openings.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>

namespace kvseq::calibrate {
namespace {

constexpr float kSamplingTemperature = 0.95F;

struct Passage {
    size_t index = 0;   // among all the corpus's passages
    size_t opening = 0; // for opening_at()
    bool has_user_text = false;
    Tokens tokens;              // what has been written so far
    std::deque<int32_t> queued; // what must come next; a token is sampled only when this is empty
    std::mt19937 random;

    void queue(const Tokens &more) { queued.insert(queued.end(), more.begin(), more.end()); }
    std::string file_name() const { return join("passage-", index); }
};

const Opening &opening_at(size_t index) { return kOpenings[index % kOpenings.size()]; }

// Returns a conversation that holds one message of the user's, and is ready for the reply. Returns nothing if the model
// has no chat template that llama.cpp knows.
std::optional<std::string> format_as_chat(const LlamaModel &model, const char *user_message) {
    const char *chat_template = libllama().llama_model_chat_template(model.get(), nullptr);
    if (!chat_template) {
        return std::nullopt;
    }
    constexpr int32_t kMaxBytes = 4096;
    std::string text(kMaxBytes, '\0');
    const llama_chat_message message{"user", user_message};
    const int32_t length = libllama().llama_chat_apply_template(chat_template, &message, /*n_msg=*/1, /*add_ass=*/true,
                                                                text.data(), kMaxBytes);
    if (length <= 0 || length > kMaxBytes) {
        return std::nullopt;
    }
    return text.substr(0, length);
}

Tokens tokenize_opening(const LlamaModel &model, size_t index) {
    const Opening &opening = opening_at(index);
    std::string text = opening.text;
    if (opening.form == OpeningForm::chat) {
        text = format_as_chat(model, opening.text).value_or(text);
    }
    return model.tokenizer().tokenize_part(text);
}

// Returns the BOS token if the model's texts start with one, and otherwise no tokens.
Tokens bos_tokens(const LlamaModel &model) {
    if (!libllama().llama_vocab_get_add_bos(model.vocabulary())) {
        return {};
    }
    return {libllama().llama_vocab_bos(model.vocabulary())};
}

// Samples from the softmax of the logits, by inverting its cumulative distribution.
int32_t sample_token(const float *logits, size_t n_vocabulary, std::mt19937 &random) {
    thread_local std::vector<float> weights;
    weights.resize(n_vocabulary);
    const double total_weight = softmax_weights(logits, n_vocabulary, kSamplingTemperature, weights.data());

    constexpr double kRandomRange = 0x1p32;
    double remaining = total_weight * static_cast<double>(random()) / kRandomRange;
    size_t token = 0;
    for (; token + 1 < n_vocabulary; ++token) {
        remaining -= weights[token];
        if (remaining < 0 || std::isnan(remaining)) {
            break;
        }
    }
    return static_cast<int32_t>(token);
}

// Queues a sampled token. If the token ends the model's text, the next opening of the same genre follows.
void queue_sampled(const LlamaModel &model, Passage &passage, int32_t token) {
    if (!libllama().llama_vocab_is_eog(model.vocabulary(), token)) {
        passage.queued.push_back(token);
        return;
    }
    // Real chats hold the token that ends a turn, and other texts do not.
    if (opening_at(passage.opening).form == OpeningForm::chat) {
        passage.queued.push_back(token);
    }
    passage.opening += kGenres;
    passage.queue(model.tokenizer().tokenize_part("\n"));
    passage.queue(tokenize_opening(model, passage.opening));
}

// Writes `length` tokens of each passage, as parallel sequences of one context. Each must have something queued.
void sample_together(const LlamaModel &model, const std::vector<Passage *> &passages, size_t length,
                     Progress &progress) {
    const size_t n_sequences = passages.size();
    llama_context_params params = model.context_params(round_up(length, kCellPadding) * n_sequences);
    params.n_seq_max = n_sequences;
    params.kv_unified = false;
    params.type_k = GGML_TYPE_F16;
    params.type_v = GGML_TYPE_F16;
    const LlamaContext context(model, params);
    const size_t n_vocabulary = vocabulary_size(context.get());
    Pool pool(params.n_threads);

    std::vector<const float *> logits(n_sequences);
    std::vector<int32_t> sampled(n_sequences);
    for (size_t position = 0; position < length; ++position) {
        Batch batch(context.get());
        for (size_t i = 0; i < n_sequences; ++i) {
            Passage &passage = *passages[i];
            if (passage.queued.empty()) {
                queue_sampled(model, passage, sampled[i]);
            }
            const int32_t token = passage.queued.front();
            passage.queued.pop_front();
            passage.tokens.push_back(token);
            batch.add(static_cast<int32_t>(i), token, static_cast<int32_t>(position), /*wants_logits=*/true);
        }
        batch.evaluate();

        for (size_t i = 0; i < n_sequences; ++i) {
            logits[i] = libllama().llama_get_logits_ith(context.get(), static_cast<int32_t>(i));
        }
        pool.each(n_sequences,
                  [&](size_t i) { sampled[i] = sample_token(logits[i], n_vocabulary, passages[i]->random); });
        progress.advance(kSamplingCost * static_cast<double>(n_sequences));
    }
}

// Replaces spaces with line breaks, so that lines keep to about `width` bytes.
Tokens hard_wrap(const LlamaTokenizer &tokenizer, const Tokens &tokens, size_t width) {
    Tokens wrapped;
    size_t column = 0;
    for (const int32_t token : tokens) {
        std::string text = tokenizer.visible_piece(token);
        const bool starts_word = text.size() > 1 && text[0] == ' ' && valid_utf8_prefix(text) == text.size();
        if (starts_word && column + text.size() > width) {
            text[0] = '\n';
            const Tokens on_new_line = tokenizer.tokenize_literally(text);
            wrapped.insert(wrapped.end(), on_new_line.begin(), on_new_line.end());
        } else {
            wrapped.push_back(token);
        }

        const size_t line_break = text.rfind('\n');
        if (line_break == std::string::npos) {
            column += text.size();
        } else {
            column = text.size() - line_break - 1;
        }
    }
    return wrapped;
}

// Returns the documents that the user's text may fill, in the order in which it fills them. Every third is a held-out
// one while those last, so that even a short text is both fitted and measured on.
std::vector<size_t> documents_for_user_text(const CorpusPlan &plan) {
    std::vector<size_t> order;
    size_t next_held_out = 0;
    size_t next_fitted = plan.n_held_out;
    while (order.size() < plan.n_documents()) {
        const bool is_held_out_due = order.size() % 3 == 1 && next_held_out < plan.n_held_out;
        if (is_held_out_due || next_fitted == plan.n_documents()) {
            order.push_back(next_held_out++);
        } else {
            order.push_back(next_fitted++);
        }
    }
    const size_t two_thirds = ceil_div(2 * order.size(), 3);
    order.resize(two_thirds);
    return order;
}

// The steps of write_corpus(), in order. Document d consists of the passages from d * kPassagesPerDocument on.
class CorpusWriter {
  public:
    // Starts each passage with an opening of its document's genre.
    CorpusWriter(const LlamaModel &model, const CorpusPlan &plan)
        : model_(model), plan_(plan), bos_(bos_tokens(model)),
          passage_length_(ceil_div(plan.n_tokens, kPassagesPerDocument)),
          passages_(plan.n_documents() * kPassagesPerDocument) {
        for (size_t index = 0; index < passages_.size(); ++index) {
            const size_t document = index / kPassagesPerDocument;
            const size_t genre = document % kGenres;
            const size_t index_in_genre = document / kGenres * kPassagesPerDocument + index % kPassagesPerDocument;
            Passage &passage = passages_[index];
            passage.index = index;
            passage.opening = index_in_genre * kGenres + genre;
            passage.random.seed(plan.seed * passages_.size() + index);
            passage.queue(bos_);
            passage.queue(tokenize_opening(model, passage.opening));
        }
    }

    // Puts the user's text in place of openings. The documents are spread evenly over a long text. Where a short text
    // ends within a passage, the model continues it.
    void insert_user_text(const Tokens &text) {
        const std::vector<size_t> documents = documents_for_user_text(plan_);
        const size_t spacing = std::max(kPassagesPerDocument * passage_length_, text.size() / documents.size());
        for (size_t i = 0; i < documents.size(); ++i) {
            for (size_t part = 0; part < kPassagesPerDocument; ++part) {
                const size_t first = i * spacing + part * passage_length_;
                if (first >= text.size()) {
                    return;
                }
                const size_t last = std::min(first + passage_length_, text.size());
                Passage &passage = passages_[documents[i] * kPassagesPerDocument + part];
                passage.has_user_text = true;
                passage.queued.clear();
                passage.queue(bos_);
                passage.queue(Tokens(text.data() + first, text.data() + last));
            }
        }
    }

    // Brings every passage to its full length.
    void complete_passages(const Workspace &workspace, Progress &progress) {
        std::deque<Passage *> unwritten;
        for (Passage &passage : passages_) {
            if (complete_without_sampling(passage, workspace)) {
                progress.skip(kSamplingCost * static_cast<double>(passage_length_));
            } else {
                unwritten.push_back(&passage);
            }
        }

        while (!unwritten.empty()) {
            // The groups are of equal size, since a small last one would take nearly as long as a full one.
            const size_t n_groups = ceil_div(unwritten.size(), plan_.n_streams);
            const auto group_end = unwritten.begin() + static_cast<ptrdiff_t>(ceil_div(unwritten.size(), n_groups));
            const std::vector<Passage *> group(unwritten.begin(), group_end);
            unwritten.erase(unwritten.begin(), group_end);

            sample_together(model_, group, length_with_bos(), progress);
            for (const Passage *passage : group) {
                workspace.put(passage->file_name(), passage->tokens);
            }
        }
    }

    std::vector<Tokens> join_passages() const {
        std::vector<Tokens> documents(plan_.n_documents(), bos_);
        for (const Passage &passage : passages_) {
            const size_t document = passage.index / kPassagesPerDocument;
            Tokens text(passage.tokens.begin() + static_cast<ptrdiff_t>(bos_.size()), passage.tokens.end());

            // Models rarely write hard-wrapped prose unprompted, but they have heads that count its columns.
            const size_t genre = document % kGenres;
            if (!passage.has_user_text && (genre == kFictionGenre || genre == kArticleGenre)) {
                constexpr size_t kMinWidth = 72;
                constexpr size_t kMaxWidth = 80;
                text = hard_wrap(model_.tokenizer(), text, kMinWidth + document % (kMaxWidth - kMinWidth + 1));
            }
            documents[document].insert(documents[document].end(), text.begin(), text.end());
        }
        return documents;
    }

  private:
    size_t length_with_bos() const { return bos_.size() + passage_length_; }

    // Completes a passage that an interrupted calibration has written, or that is queued in full. Returns false for any
    // other.
    bool complete_without_sampling(Passage &passage, const Workspace &workspace) const {
        if (workspace.has(passage.file_name())) {
            const std::unique_ptr<MappedFile> file = workspace.open(passage.file_name());
            passage.tokens = Reader(file->view()).array<int32_t>(length_with_bos());
            return true;
        }
        if (passage.queued.size() >= length_with_bos()) {
            passage.tokens.assign(passage.queued.begin(), passage.queued.end());
            return true;
        }
        return false;
    }

    const LlamaModel &model_;
    const CorpusPlan plan_;
    const Tokens bos_;
    const size_t passage_length_; // without the BOS token
    std::vector<Passage> passages_;
};

} // namespace

std::vector<Tokens> write_corpus(const LlamaModel &model, const CorpusPlan &plan, const Tokens &user_text,
                                 const Workspace &workspace, Progress &progress) {
    CorpusWriter writer(model, plan);
    writer.insert_user_text(user_text);
    writer.complete_passages(workspace, progress);
    return writer.join_passages();
}

} // namespace kvseq::calibrate
