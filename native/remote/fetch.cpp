#include "remote/fetch.h"

#include "base/log.h"
#include "cache/compaction.h"
#include "remote/shared_prefix.h"
#include "store/admission.h"

namespace kvseq {
namespace {

constexpr size_t kMinFetchedTokens = 16;
constexpr double kBackOffSeconds = 60; // after a failure, so that each prompt does not wait for the same one

Bytes get_required(Transfer &transfer, const std::string &name) {
    std::optional<Bytes> object = transfer.get(name);
    if (!object) {
        fail(KVSEQ_ERR_IO, "the shared store lacks ", name);
    }
    return std::move(*object);
}

void download_profile_if_lacking(Transfer &transfer, Profiles &profiles, const Digest &id) {
    const std::optional<Error> error = profiles.load_error(id);
    if (!error) {
        return;
    }
    if (!error->is_loss()) {
        throw Error(*error); // the file is there, and may be readable later
    }
    profiles.import(get_required(transfer, store::profile_name(id)), id);
}

store::Record download_record(Transfer &transfer, const store::Manifest::Item &item, const Digest &root_id) {
    const Bytes object = get_required(transfer, store::record_name(item.content));
    require_valid(digest(object) == item.content, "a shared record is not what its name says");
    store::Record record = store::parse_record(object, item.id);
    store::Header &header = record.header;
    require_valid(header.kind == item.kind && header.begin == item.begin && header.end() == item.end && !header.base &&
                      header.coding != store::Coding::raw,
                  "a shared record is not what its manifest says");
    if (header.begin == 0) {
        header.parent = root_id; // each store has its own
    }
    return record;
}

std::vector<store::Manifest::Item> items_lacking_in(const store::Store &store, const SharedPrefix &prefix) {
    std::vector<store::Manifest::Item> lacking;
    store.query([&](store::Index &index) {
        lacking.clear();
        for (const store::Manifest::Item &item : prefix.items) {
            const std::optional<store::Row> row = index.find(item.id);
            if (!row || row->end < item.end) {
                lacking.push_back(item);
            }
        }
    });
    return lacking;
}

// Goes from the prompt's start to its end, so that whatever arrives in time is of use.
void download(Transfer &transfer, CacheResources &resources, const Root &root, const SharedPrefix &prefix,
              const Prompt &prompt) {
    const store::Store &store = resources.store;
    const std::optional<Digest> root_id = root.find_or_add(store);
    if (!root_id) {
        throw store.refuse({});
    }
    for (const store::Manifest::Item &item : prefix.items) {
        if (item.profile) {
            download_profile_if_lacking(transfer, resources.profiles, item.profile);
        }
    }

    const std::vector<store::Manifest::Item> lacking = items_lacking_in(store, prefix);
    Pool pool(resources.n_threads);
    const Compactor compactor(resources, pool, resources.is_closed);
    uint64_t earlier_bytes = 0;
    for (size_t first = 0; first < lacking.size(); first += Transfer::kMaxParallel) {
        const size_t count = std::min(Transfer::kMaxParallel, lacking.size() - first);
        store::RecordChain offer;
        offer.earlier_bytes = earlier_bytes;
        offer.allows_duplicate = true; // later shared records are predicted from these very ones
        offer.records.resize(count);
        offer.keys.resize(count);
        Transfer::in_parallel(count, [&](size_t i) {
            const store::Manifest::Item &item = lacking[first + i];
            offer.records[i] = download_record(transfer, item, *root_id);
            offer.keys[i] = store::prefix_key(root.name(), prompt.tokens, std::min(item.end, prefix.length));
        });
        compactor.make_room_for(offer.bytes());
        if (store.append(offer) != store::Store::Outcome::stored) {
            throw store.refuse({}); // no keys, since the save that follows the prefill counts the refusal
        }
        earlier_bytes = transfer.bytes_received();
    }
}

} // namespace

double request_fetch_timeout(const StoreOptions &options) {
    return options.shared_timeout.value_or(Transfer::kRequestTimeout);
}

bool is_worth_fetching(const CacheResources &resources, const Prompt &prompt, size_t n_known) {
    if (!resources.store_options.shared || n_known + kMinFetchedTokens >= prompt.size()) {
        return false;
    }
    return resources.store.config().clock() > resources.shared_store_failed_at + kBackOffSeconds;
}

void fetch_for_request(const PrefixCache &cache, const Prompt &prompt, size_t n_known) {
    CacheResources &resources = cache.resources();
    try {
        Transfer transfer(resources.store_options, Transfer::kRequestTimeout, &resources.is_closed);
        SharedPrefixQuery query{cache.identity(), prompt.tokens, resources.options.level};
        query.n_known = n_known;
        query.fingerprint = &cache.format().fingerprint;
        query.needs_checkpoint = cache.format().needs_checkpoints();
        const SharedPrefix prefix = find_shared_prefix(transfer, query);
        if (prefix.length >= n_known + kMinFetchedTokens) {
            download(transfer, resources, cache.root(), prefix, prompt);
        }
    } catch (const std::exception &error) {
        resources.shared_store_failed_at = resources.store.config().clock();
        if (!resources.is_closed) {
            warn("not fetched: ", error.what());
        }
    }
}

Json pull(CacheResources &resources, const Identity &identity, const ModelFacts &facts, const Path &model_path,
          const Prompt &prompt) {
    Transfer transfer(resources.store_options, Transfer::kCommandTimeout);
    const SharedPrefix prefix = find_shared_prefix(transfer, {identity, prompt.tokens, resources.options.level});
    if (prefix.length > 0) {
        const Root root(identity, {facts.name, model_path, prefix.has_checkpoint, prefix.fingerprint});
        download(transfer, resources, root, prefix, prompt);
    }
    return {{"prompt_tokens", prompt.size()},
            {"shared_tokens", prefix.length},
            {"bytes_received", transfer.bytes_received()}};
}

} // namespace kvseq
