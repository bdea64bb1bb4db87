#include "admin/manage.h"

#include "admin/why.h"
#include "base/log.h"
#include "base/text.h"
#include "cache/record_check.h"
#include "calibrate/workspace.h"
#include "model/profile_file.h"
#include "model/profiles.h"
#include "remote/fetch.h"
#include "remote/publish.h"
#include "store/branches.h"
#include "store/inventory.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr size_t kIdDigits = 12;
constexpr size_t kPreviewTokens = 12;

std::string short_id(const Digest &id) { return id.hex().substr(0, kIdDigits); }

Json stats(const Settings &settings) {
    store::Inventory inventory = store::take_inventory(settings.store());
    const auto count = [&](const char *name) { return std::llround(inventory.numbers[name]); };
    const auto difference = [](uint64_t a, uint64_t b) { return static_cast<int64_t>(a - b); };
    uint64_t profile_bytes = 0;
    for (const Path &path : Profiles(settings).files()) {
        profile_bytes += size_of(path);
    }
    return {{"directory", settings.folder().string()},
            {"bytes", inventory.usage},
            {"max_bytes", inventory.capacity ? Json(inventory.capacity) : Json()},
            {"profile_bytes", profile_bytes},
            {"entries", inventory.entries.size()},
            {"chunks", inventory.n_chunks},
            {"tokens", inventory.n_tokens},
            {"hits", count("hits")},
            {"misses", count("misses")},
            {"tokens_restored", count("tokens_restored")},
            {"prefill_seconds_saved", inventory.numbers["seconds_saved"]},
            {"raw_bytes", inventory.unshared_bytes},
            {"bytes_saved_by_sharing", difference(inventory.unshared_bytes, inventory.raw_bytes)},
            {"bytes_saved_by_coding", difference(inventory.raw_bytes, inventory.coded_bytes)}};
}

// Turns tokens back into text, with the model's file if it is where it was.
class Vocabularies {
  public:
    explicit Vocabularies(const Settings &settings) : settings_(settings) {}

    const LlamaModel *find(const Json &root) {
        const std::string weights = root.value("identity", Json::object()).value("weights", "");
        std::unique_ptr<LlamaModel> &model = models_[weights];
        for (const Path &path : {settings_.model, Path(root.value("path", ""))}) {
            Settings located = settings_;
            located.model = path;
            try {
                if (!model && is_present(path) && gguf_digest(settings_.store(), path).hex() == weights) {
                    model = std::make_unique<LlamaModel>(located, true);
                }
            } catch (const Error &) { // NOLINT(bugprone-empty-catch): the entry is listed without its text
            }
        }
        return model.get();
    }

  private:
    const Settings &settings_;
    std::map<std::string, std::unique_ptr<LlamaModel>> models_;
};

Json preview(const LlamaModel *model, const store::Store &store, const store::Entry &entry) {
    const Tokens tokens = store::tokens_of(store, entry.path);
    const size_t n = tokens.size();
    if (!model || n < entry.last.end) {
        return nullptr;
    }
    return n <= 2 * kPreviewTokens
               ? model->text(tokens, 0, n)
               : model->text(tokens, 0, kPreviewTokens) + " ... " + model->text(tokens, n - kPreviewTokens, n);
}

Json list(const Settings &settings) {
    const store::Store store = settings.store();
    const store::Inventory inventory = store::take_inventory(store);
    const store::Probabilities probabilities(store);
    Vocabularies vocabularies(settings);
    std::map<Digest, std::pair<std::string, const LlamaModel *>> roots;
    Json report{{"entries", Json::array()}, {"conversations", Json::array()}};
    for (const store::Entry &entry : inventory.entries) {
        if (!roots.count(entry.root)) {
            const Json root = describe_root(store, entry.root);
            roots[entry.root] = {root.value("name", ""), vocabularies.find(root)};
        }
        const auto &[name, model] = roots[entry.root];
        std::vector<store::Link> chunks = entry.path;
        chunks.resize(chunks.size() - (entry.last.kind == store::Kind::snapshot));
        const double chance = probabilities.of(entry.root, chunks);
        report["entries"].push_back(
            {{"id", short_id(entry.last.id)},
             {"model", name},
             {"tokens", entry.last.end},
             {"level", name_of(entry.last.level)},
             {"bytes", entry.bytes},
             {"visits", std::round(100 * std::exp2(entry.last.heat - store.config().heat())) / 100},
             {"probability", chance},
             {"prefix_bits", std::max(0.0, -std::log2(chance))},
             {"last_used", std::llround(entry.last.last_used)},
             {"pinned", entry.last.pinned},
             {"text", preview(model, store, entry)}});
    }
    for (const store::Row &row : inventory.conversations) {
        if (const auto record = store.read(row.id, json_in)) {
            const Json conversation = json_in(*record);
            report["conversations"].push_back({{"id", short_id(row.id)},
                                               {"name", conversation.at("name")},
                                               {"messages", conversation.at("messages").size()}});
        }
    }
    return report;
}

void verify_profile(const store::Store &store, const Path &path, store::Findings &findings) {
    try {
        if (is_intact_profile(InputFile(path).read_all().view())) {
            return;
        }
    } catch (const Error &error) {
        findings.skipped.emplace_back(error.what());
        return;
    }
    const size_t n_records =
        is_missing(store.config().folder()) ? 0 : store::remove_with_profile(store, *profile_id_of(path));
    real_files().remove(path);
    findings.repairs.push_back(join("removed the damaged profile ", path.string(), " and the ", n_records,
                                    " records that needed it; run `kvseq calibrate` again"));
}

Json verify(const Settings &settings) {
    const store::Store store = settings.store();
    Profiles profiles(settings);
    store::Verdict verdict;
    try {
        store::Findings own;
        for (const Path &path : profiles.files()) {
            verify_profile(store, path, own);
        }
        verdict = store::verify(store, record_check(profiles));
        verdict.repairs.insert(verdict.repairs.begin(), own.repairs.begin(), own.repairs.end());
        verdict.skipped.insert(verdict.skipped.begin(), own.skipped.begin(), own.skipped.end());
    } catch (const Error &error) {
        if (error.fault() != Fault::unsupported) {
            throw;
        }
        verdict.skipped.push_back(join("the store is not used: ", error.what()));
    }
    if (!verdict.skipped.empty()) {
        warn(verdict.skipped.size(), " could not be checked, and are left as they are; ", verdict.skipped[0]);
    }
    return {{"records", verdict.n_records}, {"repairs", verdict.repairs}, {"skipped", verdict.skipped}};
}

// Trie nodes, as a record and a position in it.
std::vector<store::Link> targets(const Settings &settings, const std::optional<std::string> &id,
                                 const std::optional<std::string> &prompt, bool snapshots) {
    if (id.has_value() == prompt.has_value()) {
        fail(KVSEQ_ERR_ARGUMENT, "name an entry by its id, or by a model and a prompt");
    }
    const store::Store store = settings.store();
    if (id) {
        const store::Row row = store::find_entry(store, *id);
        return {{row.id, {}, {}, row.level, row.begin, row.end}};
    }
    std::vector<store::Link> links;
    for (const store::Match &match : PromptSearch(settings, *prompt).holders()) {
        links.push_back(match.path.back());
        if (const auto snapshot = snapshots ? store.snapshot(match, {settings.level}) : std::nullopt) {
            links.back().id = snapshot->id;
        }
    }
    if (links.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "that prompt is not stored whole; `kvseq cache why` shows what is");
    }
    return links;
}

// The entry of that id, or else the smallest that holds the prompt and serves the settings' level.
store::Match chosen_path(Settings settings, const std::optional<std::string> &id,
                         const std::optional<std::string> &prompt) {
    const store::Store store = settings.store();
    settings.may_depend = false;
    if (prompt && PromptSearch(settings, *prompt).holders().empty()) {
        settings.may_depend = true; // so that publish() can say why a delta will not do
    }
    const std::vector<store::Link> links = targets(settings, id, prompt, false);
    const auto serves = std::find_if(links.rbegin(), links.rend(),
                                     [&](const store::Link &link) { return link.level <= settings.level; });
    const store::Link &last = serves == links.rend() ? links.front() : *serves;
    const bool is_checkpoint = last.begin == last.end;
    return store.path_to(is_checkpoint ? store::find_entry(store, last.id.hex()).parent : last.id, last.end);
}

} // namespace

Json manage(const Settings &settings, const std::string &action, const std::optional<std::string> &id,
            std::optional<std::string> prompt) {
    const store::Store store = settings.store();
    if (!prompt && !settings.texts.empty()) {
        prompt = read_prompt(settings.texts.back());
    }
    if (action == "push") {
        return publish(settings, chosen_path(settings, id, prompt));
    }
    if (action == "pull") {
        if (id || prompt.value_or("").empty()) {
            fail(KVSEQ_ERR_ARGUMENT, "'pull' needs a model and a prompt that is not empty");
        }
        return pull(settings, *prompt);
    }
    if (action == "why") {
        return PromptSearch(settings, prompt.value_or("")).explain();
    }
    if (action == "pin" || action == "unpin") {
        Json ids = Json::array();
        for (const store::Link &link : targets(settings, id, prompt, true)) {
            store::pin(store, link.id, action == "pin");
            ids.push_back(short_id(link.id));
        }
        return {{action + "ned", ids}};
    }
    if (action == "remove") {
        size_t count = 0;
        for (const store::Link &link : targets(settings, id, prompt, false)) {
            count += store::remove(store, link.id, link.end, shorten_chunk);
        }
        return {{"removed", count}};
    }
    if (id || prompt) {
        fail(KVSEQ_ERR_ARGUMENT, "'", action, "' takes no id or prompt");
    }
    if (action == "purge") {
        calibrate::discard_workspaces(Profiles(settings).folder());
        return {{"removed", store::purge(store)}};
    }
    for (const auto &[name, report] : {std::pair{"stats", &stats}, {"list", &list}, {"verify", &verify}}) {
        if (action == name) {
            return report(settings);
        }
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown action '", action,
         "': use stats, list, why, verify, pin, unpin, remove, purge, push or pull");
}

} // namespace kvseq
