#include "remote/fetch.h"

#include "base/log.h"
#include "llama/model.h"
#include "remote/transfer.h"
#include "store/admission.h"
#include "store/manifest.h"

namespace kvseq {
namespace {

using Item = store::Manifest::Item;

constexpr size_t kLeastGain = 16;   // tokens
constexpr double kRestSeconds = 60; // after a failure, so that each prompt does not wait for the same one

// What one manifest has of a prompt.
struct Offer {
    Json probe;
    std::vector<Item> items; // no more than can be restored
    uint32_t length = 0;
    bool has_checkpoint = false;
};

Offer offer_of(const store::Manifest &manifest, const Tokens &prompt, uint32_t mark, bool needs_checkpoint) {
    Offer offer{Json::parse(manifest.probe, nullptr, false)};
    require_sound(offer.probe.is_object(), "a manifest has no probe");
    offer.length = mark + common_prefix(manifest.tail, {prompt.begin() + mark, prompt.end()});
    const Item *checkpoint = nullptr;
    for (const Item &item : manifest.items) {
        // The prompt's last token is always evaluated.
        if (item.kind == store::Kind::snapshot && item.end <= std::min<size_t>(offer.length, prompt.size() - 1) &&
            (!checkpoint || item.end > checkpoint->end)) {
            checkpoint = &item;
        }
        needs_checkpoint |= item.kind == store::Kind::snapshot;
    }
    offer.length = checkpoint ? checkpoint->end : needs_checkpoint ? 0 : offer.length;
    std::copy_if(manifest.items.begin(), manifest.items.end(), std::back_inserter(offer.items), [&](const Item &item) {
        return item.kind == store::Kind::chunk ? item.begin < offer.length : &item == checkpoint;
    });
    offer.has_checkpoint = checkpoint != nullptr;
    return offer;
}

class Fetch {
  public:
    Fetch(CacheResources &resources, const Identity &identity, const Tokens &prompt, double default_seconds)
        : transfer(resources.settings, default_seconds, &resources.is_closed), resources_(resources),
          spellings_(identity.spellings()), prompt_(prompt), marks_(store::marks_of(prompt.size())) {}

    // The longest at any level that serves. `own` is this machine's probe, if it is known.
    Offer find(size_t n_stored, const StateFormat *own) {
        Offer best;
        const bool needs_checkpoint = own && own->rest != CheckpointKind::none;
        for (const Json &parts : spellings_) {
            for (const Level level : {Level::compact, Level::high, Level::lossless}) {
                if (level > resources_.settings.level || best.length + 1 >= prompt_.size()) {
                    continue;
                }
                const size_t n_known = std::max<size_t>(n_stored, best.length);
                Offer offer = find_at(Identity::name_of(parts), level, n_known, needs_checkpoint);
                if (offer.length > best.length && (!own || own->resembles(offer.probe))) {
                    best = std::move(offer);
                }
            }
        }
        return best;
    }

    // From the prompt's start to its end, so whatever arrives in time is of use.
    void take(const Offer &offer, const Root &root) {
        const auto top = root.find_or_add(resources_.store);
        if (!top) {
            throw resources_.store.refuse({});
        }
        for (const Item &item : offer.items) {
            take_profile(item.profile);
        }
        std::vector<Item> missing;
        resources_.store.query([&](store::Index &index) {
            std::copy_if(offer.items.begin(), offer.items.end(), std::back_inserter(missing), [&](const Item &item) {
                const auto row = index.find(item.id);
                return !row || row->end < item.end;
            });
        });
        uint64_t n_bytes = 0;
        for (size_t first = 0; first < missing.size(); first += Transfer::kWidth) {
            store::Offer batch{{}, {}, n_bytes, true};
            for (size_t i = first; i < std::min(first + Transfer::kWidth, missing.size()); ++i) {
                batch.keys.push_back(store::prefix_key(root.name(), prompt_, std::min(missing[i].end, offer.length)));
            }
            batch.records.resize(batch.keys.size());
            Transfer::each(batch.keys.size(),
                           [&](size_t i) { batch.records[i] = get_record(missing[first + i], *top); });
            if (resources_.store.append(batch) != store::Store::Outcome::stored) {
                throw resources_.store.refuse({}); // the save that follows the prefill counts it
            }
            n_bytes = transfer.bytes_received();
        }
    }

    Transfer transfer;

  private:
    Offer find_at(const Digest &identity, Level level, size_t n_known, bool needs_checkpoint) {
        // The first question is at the last mark that is known already, so a miss takes one round trip.
        size_t low = std::upper_bound(marks_.begin(), marks_.end(), n_known) - marks_.begin(), high = marks_.size();
        low -= low > 0;
        Offer offer;
        for (size_t at = low; low < high; at = (low + high) / 2) {
            if (const auto bytes = transfer.get(store::manifest_name(identity, level, prompt_, marks_[at]))) {
                offer = offer_of(store::Manifest::read(*bytes), prompt_, marks_[at], needs_checkpoint);
                low = at + 1;
            } else {
                high = at;
            }
        }
        return offer;
    }

    Bytes get_named(const std::string &name) {
        std::optional<Bytes> object = transfer.get(name);
        if (!object) {
            fail(KVSEQ_ERR_IO, "the shared store lacks ", name);
        }
        return std::move(*object);
    }

    void take_profile(const Digest &id) {
        const std::optional<Error> obstacle = id ? resources_.profiles.obstacle(id) : std::nullopt;
        if (obstacle && !obstacle->is_loss()) {
            throw Error(*obstacle);
        }
        if (obstacle) {
            resources_.profiles.import(get_named(store::profile_name(id)), id);
        }
    }

    store::Record get_record(const Item &item, const Digest &top) {
        const Bytes object = get_named(store::record_name(item.content));
        require_sound(digest(object) == item.content, "a shared record is not what its name says");
        store::Record record = store::parse_record(object, item.id);
        store::Header &header = record.header;
        require_sound(header.kind == item.kind && header.begin == item.begin && header.end() == item.end &&
                          !header.base,
                      "a shared record is not what its manifest says");
        header.parent = header.begin == 0 ? top : header.parent;
        return record;
    }

    CacheResources &resources_;
    const std::vector<Json> spellings_;
    const Tokens &prompt_;
    const std::vector<uint32_t> marks_;
};

} // namespace

double fetch_seconds(const Settings &settings) { return settings.shared_seconds.value_or(Transfer::kLookupSeconds); }

bool may_fetch(const CacheResources &resources, const Tokens &prompt, size_t n_stored) {
    return resources.settings.shared && n_stored + kLeastGain < prompt.size() &&
           resources.store.config().clock() > resources.shared_failed_at + kRestSeconds;
}

void fetch_for(const PrefixCache &cache, const Tokens &prompt, size_t n_stored) {
    try {
        Fetch fetch(cache.resources, cache.identity, prompt, Transfer::kLookupSeconds);
        if (const Offer offer = fetch.find(n_stored, &cache.probe()); offer.length >= n_stored + kLeastGain) {
            fetch.take(offer, cache.root);
        }
    } catch (const std::exception &error) {
        cache.resources.shared_failed_at = cache.resources.store.config().clock();
        if (!cache.resources.is_closed) {
            warn("not fetched: ", error.what());
        }
    }
}

Json pull(Settings settings, const std::string &prompt) {
    settings.is_warming = true;
    CacheResources resources(settings);
    const LlamaModel vocabulary(settings, true);
    const ModelFacts facts = vocabulary.facts();
    const Tokens tokens = vocabulary.tokenize_prompt(prompt, longest_stored_prompt(settings, facts));
    const Identity identity = Identity::for_prompt(settings, facts, tokens.size());
    Fetch fetch(resources, identity, tokens, Transfer::kCommandSeconds);
    const Offer offer = fetch.find(0, nullptr);
    if (offer.length) {
        const StateFormat theirs(offer.probe, offer.has_checkpoint ? CheckpointKind::partial : CheckpointKind::none);
        fetch.take(offer, Root(identity, facts, settings.model, theirs));
    }
    return {{"prompt_tokens", tokens.size()},
            {"shared_tokens", offer.length},
            {"bytes_received", fetch.transfer.bytes_received()}};
}

} // namespace kvseq
