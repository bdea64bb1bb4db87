#include "admin/list.h"

#include "cache/record_check.h"
#include "cache/root.h"
#include "store/branches.h"
#include "store/inventory.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr size_t kShortIdDigits = 12;
constexpr size_t kPreviewTokens = 12; // from each end of a prompt

// The model of each root, looked up once.
class ListedModels {
  public:
    struct Model {
        std::string name;
        std::shared_ptr<const Tokenizer> tokenizer; // null if it cannot be loaded
    };

    ListedModels(const store::Store &store, const ModelOptions &given, const TokenizerLoader &load_tokenizer)
        : store_(store), given_(given), load_tokenizer_(load_tokenizer), files_(store) {}

    const Model &of_root(const Digest &root_id) {
        if (by_root_.count(root_id) == 0) {
            const Json root = describe_root(store_, root_id);
            const std::string weights = root.value("identity", Json::object()).value("weights", "");
            std::shared_ptr<const Tokenizer> &tokenizer = by_weights_[weights];
            for (const Path &path : {given_.path, Path(root.value("path", ""))}) {
                if (!tokenizer) {
                    tokenizer = try_to_load(path, weights);
                }
            }
            by_root_[root_id] = {root.value("name", ""), tokenizer};
        }
        return by_root_[root_id];
    }

  private:
    std::shared_ptr<const Tokenizer> try_to_load(const Path &path, const std::string &weights) {
        try {
            if (!is_present(path) || files_.of(path).hex() != weights) {
                return nullptr;
            }
            ModelOptions model = given_;
            model.path = path;
            return load_tokenizer_(model);
        } catch (const Error &) {
            return nullptr;
        }
    }

    const store::Store &store_;
    const ModelOptions &given_;
    const TokenizerLoader &load_tokenizer_;
    FileDigests files_;
    std::map<std::string, std::shared_ptr<const Tokenizer>> by_weights_;
    std::map<Digest, Model> by_root_;
};

// The start and the end of an entry's text, or null if that cannot be had.
Json preview(const store::Store &store, const store::Entry &entry, const Tokenizer *tokenizer) {
    const Tokens tokens = store::tokens_of(store, entry.path);
    const size_t n_tokens = tokens.size();
    if (!tokenizer || n_tokens < entry.last.end) {
        return nullptr;
    }
    if (n_tokens <= 2 * kPreviewTokens) {
        return tokenizer->text(tokens, 0, n_tokens);
    }
    return tokenizer->text(tokens, 0, kPreviewTokens) + " ... " +
           tokenizer->text(tokens, n_tokens - kPreviewTokens, n_tokens);
}

Json describe_entry(const store::Store &store, const store::Entry &entry, const ListedModels::Model &model,
                    const store::Probabilities &probabilities) {
    std::vector<store::Link> chunks = entry.path;
    if (entry.last.kind == store::Kind::checkpoint) {
        chunks.pop_back();
    }
    const double probability = probabilities.of(entry.root, chunks);
    const double decayed_visits = std::exp2(entry.last.heat - store.config().heat());
    return {{"id", short_id(entry.last.id)},
            {"model", model.name},
            {"tokens", entry.last.end},
            {"level", name_of(entry.last.level)},
            {"bytes", entry.bytes},
            {"visits", std::round(100 * decayed_visits) / 100},
            {"probability", probability},
            {"prefix_bits", prefix_bits(probability)},
            {"last_used", std::llround(entry.last.last_used)},
            {"pinned", entry.last.pinned},
            {"text", preview(store, entry, model.tokenizer.get())}};
}

Json list_conversations(const store::Store &store, const store::Inventory &inventory) {
    Json conversations = Json::array();
    for (const store::Row &row : inventory.conversations) {
        if (const std::optional<store::Record> record = store.read(row.id, json_payload)) {
            const Json conversation = json_payload(*record);
            conversations.push_back({{"id", short_id(row.id)},
                                     {"name", conversation.at("name")},
                                     {"messages", conversation.at("messages").size()}});
        }
    }
    return conversations;
}

} // namespace

std::string short_id(const Digest &id) { return id.hex().substr(0, kShortIdDigits); }

double prefix_bits(double probability) { return std::max(0.0, -std::log2(probability)); }

Json list_entries(const StoreOptions &options, const ModelOptions &model, const TokenizerLoader &load_tokenizer) {
    const store::Store store = options.open();
    const store::Inventory inventory = store::take_inventory(store);
    const store::Probabilities probabilities(store);
    ListedModels models(store, model, load_tokenizer);
    Json entries = Json::array();
    for (const store::Entry &entry : inventory.entries) {
        entries.push_back(describe_entry(store, entry, models.of_root(entry.root), probabilities));
    }
    return {{"entries", std::move(entries)}, {"conversations", list_conversations(store, inventory)}};
}

} // namespace kvseq
