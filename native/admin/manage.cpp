#include "admin/manage.h"

#include "admin/compare.h"
#include "admin/list.h"
#include "admin/stats.h"
#include "admin/trie.h"
#include "admin/verify.h"
#include "admin/why.h"
#include "base/text.h"
#include "cache/request_log.h"
#include "cache/shorten.h"
#include "remote/fetch.h"
#include "remote/publish.h"
#include "store/inventory.h"
#include "store/removal.h"

namespace kvseq {
namespace {

// The actions that concern one entry or prompt.
class EntryActions {
  public:
    EntryActions(const Settings &settings, const ManageRequest &request, const TokenizerLoader &load_tokenizer)
        : settings_(settings), request_(request), load_tokenizer_(load_tokenizer), store_(settings.store.open()) {}

    Json why() const { return explain_lookup(store_, identify(request_.prompt.value_or("")), settings_.cache.level); }

    Json text() const { return report_text(store_, settings_.model.path, store::find_entry(store_, required_id())); }

    Json compare() const {
        return compare_with_stored(store_, settings_.model.path, read_request_log(store_), required_id());
    }

    Json set_pinned(bool pinned) const {
        Json ids = Json::array();
        for (const Digest &id : records_to_pin()) {
            store::pin(store_, id, pinned);
            ids.push_back(short_id(id));
        }
        return {{pinned ? "pinned" : "unpinned", ids}};
    }

    Json remove() const {
        size_t n_removed = 0;
        if (const std::optional<store::Row> row = entry_by_id()) {
            n_removed = store::remove(store_, row->id, row->end, shorten_chunk);
        } else {
            for (const store::Match &path : paths_of_prompt()) {
                n_removed += store::remove(store_, path.path.back().id, path.length(), shorten_chunk);
            }
        }
        return {{"removed", n_removed}};
    }

    Json push() const { return publish(settings_.store, path_to_publish(), settings_.cache.level); }

    Json pull() const {
        if (request_.id || request_.prompt.value_or("").empty()) {
            fail(KVSEQ_ERR_ARGUMENT, "'pull' needs a model and a prompt that is not empty");
        }
        StoreOptions options = settings_.store;
        options.is_warming = true;
        CacheResources resources(options, settings_.cache, settings_.compute.n_threads);
        const IdentifiedPrompt named = identify(*request_.prompt);
        return kvseq::pull(resources, named.identity, named.facts, settings_.model.path, named.prompt);
    }

  private:
    IdentifiedPrompt identify(const std::string &text) const {
        return identify_prompt(settings_, text, load_tokenizer_);
    }

    const std::string &required_id() const {
        if (!request_.id || request_.prompt) {
            fail(KVSEQ_ERR_ARGUMENT, "'", request_.action, "' takes an id, and no prompt");
        }
        return *request_.id;
    }

    // Returns nothing if the entry is named by its prompt.
    std::optional<store::Row> entry_by_id() const {
        if (request_.id.has_value() == request_.prompt.has_value()) {
            fail(KVSEQ_ERR_ARGUMENT, "name an entry by its id, or by a model and a prompt");
        }
        if (!request_.id) {
            return std::nullopt;
        }
        return store::find_entry(store_, *request_.id);
    }

    static std::vector<store::Match> require_any(std::vector<store::Match> paths) {
        if (paths.empty()) {
            fail(KVSEQ_ERR_ARGUMENT, "that prompt is not stored whole; `kvseq cache why` shows what is");
        }
        return paths;
    }

    std::vector<store::Match> paths_of_prompt() const {
        return require_any(paths_holding(store_, identify(*request_.prompt)));
    }

    // A pin keeps a record and all before it. So for a prompt it goes on the last checkpoint, if there is one.
    std::vector<Digest> records_to_pin() const {
        if (const std::optional<store::Row> row = entry_by_id()) {
            return {row->id};
        }
        std::vector<Digest> ids;
        for (const store::Match &path : paths_of_prompt()) {
            const std::optional<store::Row> checkpoint = store_.last_checkpoint(path, {settings_.cache.level});
            ids.push_back(checkpoint ? checkpoint->id : path.path.back().id);
        }
        return ids;
    }

    // The entry with that id, or else the smallest that holds the prompt and serves the settings' level.
    store::Match path_to_publish() const {
        if (const std::optional<store::Row> row = entry_by_id()) {
            const bool is_checkpoint = row->begin == row->end;
            return store_.path_to(is_checkpoint ? row->parent : row->id, row->end);
        }
        const IdentifiedPrompt named = identify(*request_.prompt);
        StoreOptions publishable = settings_.store;
        publishable.is_self_contained = true;
        std::vector<store::Match> paths = paths_holding(publishable.open(), named, Profiles(publishable).hidden_ids());
        if (paths.empty()) { // take any other, so that publish() can say why that will not do
            StoreOptions any = settings_.store;
            any.is_self_contained = false;
            paths = require_any(paths_holding(any.open(), named));
        }
        store::Match chosen = paths.front();
        for (const store::Match &path : paths) { // from the best level to the smallest
            if (path.path.back().level <= settings_.cache.level) {
                chosen = path;
            }
        }
        return chosen;
    }

    const Settings &settings_;
    const ManageRequest &request_;
    const TokenizerLoader &load_tokenizer_;
    const store::Store store_;
};

Json report_log(const store::Store &store) {
    Json requests = Json::array();
    for (Json record : read_request_log(store)) {
        record["summary"] = summarize_request(record);
        requests.push_back(std::move(record));
    }
    return {{"requests", std::move(requests)}};
}

} // namespace

Json manage(const Settings &settings, ManageRequest request, const ManageHooks &hooks) {
    // A prompt may also be given as the file of the option "text".
    if (!request.prompt && !settings.calibration.texts.empty()) {
        request.prompt = read_prompt(settings.calibration.texts.back());
    }
    const std::string &action = request.action;

    const EntryActions entry(settings, request, hooks.load_tokenizer);
    if (action == "why") {
        return entry.why();
    }
    if (action == "text") {
        return entry.text();
    }
    if (action == "compare") {
        return entry.compare();
    }
    if (action == "pin" || action == "unpin") {
        return entry.set_pinned(action == "pin");
    }
    if (action == "remove") {
        return entry.remove();
    }
    if (action == "push") {
        return entry.push();
    }
    if (action == "pull") {
        return entry.pull();
    }

    if (request.id || request.prompt) {
        fail(KVSEQ_ERR_ARGUMENT, "'", action, "' takes no id or prompt");
    }
    if (action == "stats") {
        return report_stats(settings.store);
    }
    if (action == "list") {
        return list_entries(settings.store.open(), settings.model.path);
    }
    if (action == "trie") {
        return report_trie(settings.store.open(), settings.model.path);
    }
    if (action == "log") {
        return report_log(settings.store.open());
    }
    if (action == "verify") {
        return verify_store(settings.store);
    }
    if (action == "purge") {
        hooks.discard_calibration_files(Profiles(settings.store).folder());
        std::filesystem::remove_all(settings.store.folder() / "media-layouts"); // of `kvseq serve`
        return {{"removed", store::purge(settings.store.open())}};
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown action '", action,
         "': use stats, log, list, trie, text, why, compare, verify, pin, unpin, remove, purge, push or pull");
}

} // namespace kvseq
