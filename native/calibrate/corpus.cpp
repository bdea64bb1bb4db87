#include "calibrate/corpus.h"

#include "base/log.h"
#include "base/threads.h"
#include "calibrate/openings.h"

#include <cmath>
#include <deque>
#include <random>

namespace kvseq::calibrate {
namespace {

// A document is several short passages of one kind, joined: sampling slows down as contexts grow.
constexpr size_t kPassages = 4;
constexpr size_t kKinds = 8;
constexpr float kTemperature = 0.95F;

struct Passage {
    size_t opening = 0;
    bool is_own = false; // the user's
    Tokens tokens;
    std::deque<int32_t> forced; // what must come next
    std::mt19937 random;
};

Tokens opening_tokens(const LlamaModel &model, size_t index) {
    const Opening &opening = kOpenings[index % kOpenings.size()];
    const char *pattern = libllama().llama_model_chat_template(model.get(), nullptr);
    if (opening.chat && pattern) {
        const llama_chat_message message{"user", opening.text};
        std::string text(4096, '\0');
        const int32_t length = libllama().llama_chat_apply_template(pattern, &message, 1, true, text.data(),
                                                                    static_cast<int32_t>(text.size()));
        if (length > 0 && static_cast<size_t>(length) <= text.size()) {
            return model.tokenizer().tokenize_part(text.substr(0, length));
        }
    }
    return model.tokenizer().tokenize_part(opening.text);
}

int32_t draw(const float *logits, size_t count, std::mt19937 &random) {
    thread_local std::vector<float> weights;
    weights.resize(count);
    const float top = *std::max_element(logits, logits + count);
    double total = 0;
    for (size_t i = 0; i < count; ++i) {
        total += weights[i] = std::exp((logits[i] - top) / kTemperature);
    }
    double left = total * static_cast<double>(random()) / 0x1p32;
    size_t chosen = 0;
    while (chosen + 1 < count && (left -= weights[chosen]) >= 0) {
        ++chosen;
    }
    return static_cast<int32_t>(chosen);
}

// When the model ends its text, another of the same kind begins.
void continue_passage(const LlamaModel &model, Passage &passage, int32_t drawn) {
    const bool ended = libllama().llama_vocab_is_eog(model.vocabulary(), drawn);
    if (!ended || kOpenings[passage.opening % kOpenings.size()].chat) {
        passage.forced.push_back(drawn);
    }
    if (ended) {
        passage.opening += kKinds;
        for (const Tokens &more : {model.tokenizer().tokenize_part("\n"), opening_tokens(model, passage.opening)}) {
            passage.forced.insert(passage.forced.end(), more.begin(), more.end());
        }
    }
}

void sample(const LlamaModel &model, const std::vector<Passage *> &passages, size_t length, Progress &progress) {
    llama_context_params params = model.context_params(round_up(length, 256) * passages.size());
    params.n_seq_max = passages.size();
    params.kv_unified = false;
    params.type_k = params.type_v = GGML_TYPE_F16;
    const LlamaContext runner(model, params);
    const size_t n_vocabulary = vocabulary_size(runner.get());
    Pool pool(params.n_threads);
    std::vector<const float *> logits(passages.size());
    std::vector<int32_t> drawn(passages.size());
    for (size_t position = 0; position < length; ++position) {
        Batch batch(runner.get());
        for (size_t i = 0; i < passages.size(); ++i) {
            Passage &passage = *passages[i];
            if (passage.forced.empty()) {
                continue_passage(model, passage, drawn[i]);
            }
            passage.tokens.push_back(passage.forced.front());
            passage.forced.pop_front();
            batch.add(static_cast<int32_t>(i), passage.tokens.back(), static_cast<int32_t>(position), true);
        }
        batch.evaluate();
        for (size_t i = 0; i < passages.size(); ++i) {
            logits[i] = libllama().llama_get_logits_ith(runner.get(), static_cast<int32_t>(i));
        }
        pool.each(passages.size(), [&](size_t i) { drawn[i] = draw(logits[i], n_vocabulary, passages[i]->random); });
        progress.advance(kSamplingCost * static_cast<double>(passages.size()));
    }
}

// Models rarely write hard-wrapped text unprompted, but have heads that count columns in it.
Tokens hard_wrapped(const LlamaModel &model, const Tokens &tokens, size_t width) {
    Tokens wrapped;
    size_t column = 0;
    for (const int32_t token : tokens) {
        std::string piece = model.tokenizer().visible_piece(token);
        Tokens spelled{token};
        if (column + piece.size() > width && piece.size() > 1 && piece[0] == ' ' &&
            valid_utf8_prefix(piece) == piece.size()) {
            piece[0] = '\n';
            spelled = model.tokenizer().tokenize_literally(piece);
        }
        wrapped.insert(wrapped.end(), spelled.begin(), spelled.end());
        const size_t newline = piece.rfind('\n');
        column = newline == std::string::npos ? column + piece.size() : piece.size() - newline - 1;
    }
    return wrapped;
}

// Every third is a held-out one, while they last.
std::vector<size_t> order_for_own_text(const CorpusPlan &plan) {
    std::vector<size_t> order;
    for (size_t held = 0, fit = 0; held + fit < plan.n_documents();) {
        const bool take_held = fit == plan.n_fit || (order.size() % 3 == 1 && held < plan.n_held);
        order.push_back(take_held ? held++ : plan.n_held + fit++);
    }
    order.resize(count_of(2 * order.size(), 3));
    return order;
}

} // namespace

std::vector<Tokens> write_corpus(const LlamaModel &model, const CorpusPlan &plan, const Tokens &own,
                                 const Workspace &workspace, Progress &progress) {
    const size_t length = count_of(plan.n_tokens, kPassages);
    const bool opens = libllama().llama_vocab_get_add_bos(model.vocabulary());
    const Tokens start = opens ? Tokens{libllama().llama_vocab_bos(model.vocabulary())} : Tokens();
    std::vector<Passage> passages(plan.n_documents() * kPassages);
    for (size_t i = 0; i < passages.size(); ++i) {
        const size_t document = i / kPassages;
        passages[i].opening = document % kKinds + kKinds * (i % kPassages + kPassages * (document / kKinds));
        passages[i].random.seed(i);
        const Tokens opening = opening_tokens(model, passages[i].opening);
        passages[i].forced.assign(opening.begin(), opening.end());
    }

    // Of a long text, documents come from all over. A short one ends in the opening of a passage.
    const std::vector<size_t> order = order_for_own_text(plan);
    const size_t spacing = std::max(kPassages * length, own.size() / order.size());
    for (size_t i = 0; i < order.size() * kPassages; ++i) {
        if (const size_t at = i / kPassages * spacing + i % kPassages * length; at < own.size()) {
            Passage &passage = passages[order[i / kPassages] * kPassages + i % kPassages];
            passage.forced.assign(&own[at], own.data() + std::min(at + length, own.size()));
            passage.is_own = true;
        }
    }

    std::vector<Passage *> unwritten;
    for (size_t i = 0; i < passages.size(); ++i) {
        Passage &passage = passages[i];
        passage.forced.insert(passage.forced.begin(), start.begin(), start.end());
        if (workspace.has(join("passage-", i))) {
            passage.tokens = Reader(workspace.open(join("passage-", i))->view()).array<int32_t>(length + start.size());
        } else if (passage.forced.size() >= length + start.size()) {
            passage.tokens.assign(passage.forced.begin(), passage.forced.end());
        } else {
            unwritten.push_back(&passage);
            continue;
        }
        progress.skip(kSamplingCost * static_cast<double>(length));
    }
    while (!unwritten.empty()) {
        const auto count =
            static_cast<ptrdiff_t>(count_of(unwritten.size(), count_of(unwritten.size(), plan.n_streams)));
        const std::vector<Passage *> round(unwritten.begin(), unwritten.begin() + count);
        unwritten.erase(unwritten.begin(), unwritten.begin() + count);
        sample(model, round, length + start.size(), progress);
        for (const Passage *passage : round) {
            workspace.put(join("passage-", passage - passages.data()), passage->tokens);
        }
    }

    std::vector<Tokens> documents(plan.n_documents(), start);
    for (size_t i = 0; i < passages.size(); ++i) {
        const size_t document = i / kPassages;
        Tokens text(passages[i].tokens.begin() + static_cast<ptrdiff_t>(start.size()), passages[i].tokens.end());
        if (!passages[i].is_own &&
            (document % kKinds == 0 || document % kKinds == kKinds - 1)) { // fiction and articles
            text = hard_wrapped(model, text, 72 + document % 9);
        }
        documents[document].insert(documents[document].end(), text.begin(), text.end());
    }
    return documents;
}

} // namespace kvseq::calibrate
