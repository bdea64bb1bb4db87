#include "session/session.h"

#include "base/log.h"
#include "llama/context.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

constexpr size_t kMostPendingVisits = 64, kMostScopes = 16;
// Of copies that wait to be saved. A host with ranged access serves others, and had better spend memory than stall.
constexpr SaveQueue::Limits kWholeQueue{size_t{16} << 20, size_t{256} << 20};
constexpr SaveQueue::Limits kRangedQueue{size_t{1} << 30, size_t{1} << 30};

Settings checked(const Settings &settings) {
    if (settings.kl || settings.predictor == Predictor::topk) {
        fail(KVSEQ_ERR_ARGUMENT, "a KL and the topk predictor are for compressing and measuring, not for a cache");
    }
    return settings;
}

DigestKeeper keeper_in(SaveQueue &queue, const store::Store &store) {
    return [&queue, &store](const store::Record &memo) {
        queue.push({[store, memo](const std::atomic<bool> &stop) { store_digest(store.until(stop), memo); }});
    };
}

} // namespace

Session::Host::Host(const Settings &given, llama_context *context, const llama_context_params &made_with,
                    bool is_follower)
    : settings(given), params(made_with), facts(ModelFacts::read(given.model, rope_options_of(made_with))),
      reads_target(is_follower), memory(context, StateFormat(context, facts, 0, is_follower)) {
    params.n_ctx = libllama().llama_n_ctx_seq(context);
}

Session::Session(const Settings &settings, llama_context *context, const llama_context_params &params)
    : resources_(std::make_shared<CacheResources>(checked(settings))), target_(settings, context, params, false),
      ledger_(*resources_, target_.memory.probe, libllama().llama_model_get_vocab(libllama().llama_get_model(context)),
              target_.memory.probe.is_ranged ? kRangedQueue : kWholeQueue),
      files_{{}, keeper_in(ledger_.queue, resources_->store)},
      identity_(settings, target_.facts, target_.params, files_) {
    if (target_.memory.probe.is_empty) {
        fail(KVSEQ_ERR_MODEL, "this context keeps no state of its own");
    }
    if (!settings.profile.empty()) {
        resources_->profiles.current(identity_.profile_keys());
    }
    open_store();
}

// None of this is needed for a first request, so it gets little time.
void Session::open_store() {
    auto costs = resources_->background.start([cache = scope_for(resources_->settings, 0)->target] {
        const CacheResources &resources = cache->resources;
        const std::string weights = cache->identity.weights.hex();
        try {
            cache->root.find_or_add(resources.store.until(resources.is_closed));
            return std::pair(resources.store.number("prefill:" + weights),
                             resources.store.number("restore:" + weights));
        } catch (const Error &error) {
            if (!resources.is_closed) {
                warn("the cache is not usable: ", error.what());
            }
            return std::pair(0.0, 0.0);
        }
    });
    if (is_ready(costs, kLeastPatience)) {
        std::tie(ledger_.prefill_cost, ledger_.restore_cost) = costs.get();
    }
}

Session::~Session() {
    slots_.clear();
    resources_->store.lock().hurry();
    try {
        flush(-1);
    } catch (const std::exception &error) {
        warn("visits not recorded: ", error.what());
    }
    resources_->is_closed = true;
    for (const std::shared_future<void> &fetch : ledger_.fetches) {
        if (resources_->settings.shared->calls_host()) {
            fetch.wait();
        }
    }
    resources_->background.wait(kLeastPatience); // all have been told to stop, and only the disk can hold one up
}

void Session::attach_draft(const Settings &settings, llama_context *context, const llama_context_params &params,
                           bool reads_target) {
    if (draft_ || !slots_.empty() ||
        libllama().llama_n_seq_max(context) < libllama().llama_n_seq_max(target_.memory.context)) {
        fail(KVSEQ_ERR_ARGUMENT, "attach one draft, with all of the target's sequences, before any prompt");
    }
    Settings located = settings;
    located.directory = resources_->store.config().directory;
    located.max_bytes = resources_->store.config().max_bytes;
    const Digest weights = files_.of(resources_->store, located.model, "draft model");
    if (draft_.emplace(located, context, params, reads_target).memory.probe.is_empty) {
        draft_.reset(); // it reads the target's own cache
    }
    if (resources_->settings.predictor == Predictor::draft &&
        !resources_->profiles.current(identity_.profile_keys(weights))) {
        warn("the draft predictor is not used until you run `kvseq calibrate -m MODEL -md DRAFT`");
    }
    scopes_.clear();
}

std::shared_ptr<Session::Scope> Session::scope_for(const Settings &request, int32_t sequence) {
    Settings settings = target_.settings;
    settings.space = request.space;
    settings.loras = request.loras;
    const Identity identity(settings, target_.facts, target_.params, files_);
    std::optional<StateFormat> probe;
    for (auto known = scopes_.begin(); known != scopes_.end(); ++known) {
        if ((*known)->target->identity.parts == identity.parts) {
            scopes_.splice(scopes_.begin(), scopes_, known);
            return scopes_.front();
        }
        probe = (*known)->adapters == identity.profile_key() ? (*known)->target->probe() : probe;
    }
    if (!probe) {
        const bool as_attached = identity.profile_key() == identity_.profile_key();
        probe = as_attached ? target_.memory.probe : StateFormat(target_.memory.context, target_.facts, sequence);
    }

    const auto scope = std::make_shared<Scope>();
    scope->adapters = identity.profile_key();
    scope->target = std::make_shared<const PrefixCache>(resources_, identity, target_.facts, settings.model, *probe);
    if (draft_) {
        Settings drafting = draft_->settings;
        drafting.space = request.space;
        Identity own(drafting, draft_->facts, draft_->params, files_);
        if (draft_->reads_target) {
            own.follow(identity);
        }
        scope->draft =
            std::make_shared<const PrefixCache>(resources_, own, draft_->facts, drafting.model, draft_->memory.probe);
    }
    scopes_.push_front(scope);
    scopes_.resize(std::min(scopes_.size(), kMostScopes));
    return scope;
}

Session::Slot &Session::slot_of(int32_t sequence) {
    if (sequence < 0 || static_cast<uint32_t>(sequence) >= libllama().llama_n_seq_max(target_.memory.context)) {
        fail(KVSEQ_ERR_ARGUMENT, "the context has no sequence ", sequence); // llama.cpp would abort
    }
    return slots_[sequence];
}

Session::Slot &Session::begun(int32_t sequence) {
    Slot &slot = slot_of(sequence);
    if (!slot.request) {
        fail(KVSEQ_ERR_ARGUMENT, "no prompt has begun in sequence ", sequence);
    }
    return slot;
}

void Session::begin(int32_t sequence, const Settings *request, Tokens prompt, size_t n_held) {
    Slot &slot = slot_of(sequence);
    if (n_held > prompt.size()) {
        fail(KVSEQ_ERR_ARGUMENT, "more tokens are held than the prompt has");
    }
    const Settings &settings = request ? *request : resources_->settings;
    const size_t n_exact = slot.request ? slot.request->n_exact() : SIZE_MAX;
    slot.request.reset();
    slot.scope = scope_for(settings, sequence);
    std::vector<Track> tracks;
    tracks.push_back({&target_.memory, slot.scope->target});
    if (draft_) {
        tracks.push_back({&draft_->memory, slot.scope->draft, draft_->reads_target});
    }
    slot.request.emplace(ledger_, std::move(tracks), sequence, std::move(prompt), n_held, n_exact,
                         settings.reuse_edits);
    if (ledger_.visits.size() >= kMostPendingVisits) {
        queue_visits();
    }
}

kvseq_step Session::advance(int32_t sequence, size_t n_held, double seconds) {
    return begun(sequence).request->advance(n_held, seconds);
}

void Session::save(int32_t sequence, const Tokens &tokens) {
    if (!slot_of(sequence).request) { // the host evaluated them without a word
        const size_t n_held = target_.memory.length(sequence);
        begin(sequence, nullptr, Tokens(n_held), n_held);
    }
    Slot &slot = begun(sequence);
    if (tokens.empty()) {
        return;
    }
    if (target_.memory.length(sequence) < tokens.size() || !target_.memory.is_whole(sequence)) {
        fail(KVSEQ_ERR_ARGUMENT, "sequence ", sequence, " does not hold the ", tokens.size(), " tokens to be saved");
    }
    if (*std::min_element(tokens.begin(), tokens.end()) < 0) {
        fail(KVSEQ_ERR_ARGUMENT, "a prompt with media is no function of its tokens");
    }
    try {
        queue_visits(); // first, so that eviction knows of them
        slot.scope->drafter.learn(first_of(tokens, slot.request->n_exact()), slot.request->n_old());
        has_saved_since_flush_ = true;
        slot.request->save(tokens);
    } catch (const std::exception &error) {
        warn("not stored: ", error.what());
    }
}

Tokens Session::draft(int32_t sequence, const Tokens &tokens, size_t most) {
    Slot &slot = begun(sequence);
    return slot.scope->drafter.propose(slot.scope->target, tokens, most, slot.request->pace);
}

uint64_t Session::store_size() const {
    const std::scoped_lock lock(size_mutex_);
    const bool is_stalled = size_read_.valid() && !is_ready(size_read_);
    if (!is_stalled) {
        size_read_ = resources_->background.start([store = resources_->store] {
            uint64_t size = 0;
            store.query([&](store::Index &index) { size = store.config().usage(index); });
            return size;
        });
        last_size_ = is_ready(size_read_, kLeastPatience) ? size_read_.get() : last_size_;
    }
    return last_size_;
}

void Session::note_prefill(size_t n_tokens, double seconds) {
    if (n_tokens >= kLeastTimedTokens && seconds > 0 && seconds < 1e9) {
        ledger_.prefill_cost = seconds / static_cast<double>(n_tokens);
    }
}

void Session::queue_visits() {
    if (ledger_.visits.empty()) {
        return;
    }
    for (const auto &[name, cost] : {std::pair{"prefill:", ledger_.prefill_cost}, {"restore:", ledger_.restore_cost}}) {
        if (cost > 0) {
            ledger_.visits.back().set[name + identity_.weights.hex()] = cost;
        }
    }
    ledger_.queue.push({[store = resources_->store, visits = std::exchange(ledger_.visits, {})](
                            const std::atomic<bool> &stop) { store.until(stop).record(visits); }});
}

void Session::queue_deferred_checkpoints(uint32_t least_gap) {
    ledger_.queue.push({[resources = resources_, least_gap](const std::atomic<bool> &stop) {
        resources->deferred.write(resources->store.until(stop), least_gap);
    }});
}

void Session::flush(double seconds) {
    const Deadline deadline(seconds);
    queue_visits();
    if (std::exchange(has_saved_since_flush_, false)) {
        queue_deferred_checkpoints(store::kLeastCheckpointGap);
    }
    ledger_.queue.flush(deadline);
}

void Session::confirm(const Tokens &tokens, bool pin) {
    queue_deferred_checkpoints(1);
    flush(-1);
    const PrefixCache &cache = *scope_for(resources_->settings, 0)->target;
    const bool replay = resources_->settings.level == Level::replay;
    const Tokens wanted = first_of(tokens, tokens.size() - !(can_rewind() || replay));
    const auto root = cache.root.find(resources_->store);
    const CacheHit found = replay && root ? CacheHit{cache.match(*root, wanted, Level::replay)} : cache.lookup(wanted);
    if (found.checkpoint && resources_->deferred.find(found.checkpoint->id)) {
        fail(KVSEQ_ERR_IO, "the store did not take the prompt's last checkpoint");
    }
    if (found.length() < wanted.size()) {
        fail(KVSEQ_ERR_IO, "only ", found.length(), " of the prompt's ", tokens.size(), " tokens are stored");
    }
    if (pin && !wanted.empty()) {
        store::pin(resources_->store, found.checkpoint ? found.checkpoint->id : found.match.path.back().id, true);
    }
}

} // namespace kvseq
