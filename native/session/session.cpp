#include "session/session.h"

#include "base/clock.h"
#include "base/log.h"
#include "cache/compaction.h"
#include "session/media_names.h"
#include "store/inventory.h"
#include "store/removal.h"

#include <utility>

namespace kvseq {
namespace {

constexpr size_t kMaxUnwrittenVisits = 64;
constexpr double kNoTimeout = -1;

CachedSequence sequence_in(const HostContext &context, SeqId sequence, std::shared_ptr<const PrefixCache> cache) {
    return {*context.engine, context.evaluator.get(), sequence, std::move(cache), context.reads_target};
}

// Runs on another thread. It adds the cache's root now, so that a folder that cannot be written is noticed at once.
TokenCosts add_root_and_read_costs(const PrefixCache &cache) {
    const CacheResources &resources = cache.resources();
    try {
        cache.root().find_or_add(resources.store.until(resources.is_closed));
        return TokenCosts::read(resources.store, cache.identity().weights);
    } catch (const Error &error) {
        if (!resources.is_closed) {
            warn("the cache is not usable: ", error.what());
        }
        return {};
    }
}

void compress_to_make_room(CacheResources &resources, uint64_t record_bytes, const std::atomic<bool> &stop) {
    Pool pool(resources.n_threads);
    Compactor(resources, pool, stop).make_room_for(record_bytes);
}

// What kvseq_confirm() counts as stored. At `replay`, that is the tokens alone.
CacheHit stored_part(const PrefixCache &cache, const Tokens &tokens) {
    if (cache.resources().options.level != Level::replay) {
        return cache.lookup(tokens);
    }
    CacheHit hit;
    if (const std::optional<Digest> root = cache.root().find(cache.store())) {
        hit.match = cache.match(*root, tokens, Level::replay);
    }
    return hit;
}

} // namespace

void Session::require_usable(const CacheOptions &options) {
    if (options.kl || options.predictor == Predictor::topk) {
        fail(KVSEQ_ERR_ARGUMENT, "a KL and the topk predictor are for compressing and measuring, not for a cache");
    }
}

Session::Session(std::shared_ptr<CacheResources> resources, HostContext target,
                 std::shared_ptr<const Tokenizer> tokenizer, Calibrator calibrator, HostActivity::Times idle_times)
    : resources_(std::move(resources)), target_(std::move(target)),
      services_(*resources_, *target_.engine, std::move(tokenizer)),
      files_(resources_->store, [this](const store::Record &record) { queue_digest(record); }),
      scopes_(resources_, target_, files_),
      idle_work_{resources_, std::make_shared<HostActivity>(idle_times), std::move(calibrator),
                 scopes_.attached_identity().weights, std::filesystem::absolute(target_.model.path)} {
    if (!target_.engine->format().has_own_state) {
        fail(KVSEQ_ERR_MODEL, "this context keeps no state of its own");
    }
    if (!resources_->store_options.profile.empty()) {
        resources_->profiles.current(scopes_.attached_identity().profile_keys()); // throws if that file will not do
    }
    open_store();
}

// A first request needs none of this, so it gets little time.
void Session::open_store() {
    auto costs = resources_->background.start([cache = attached_cache()] { return add_root_and_read_costs(*cache); });
    if (is_ready(costs, kMinReadTimeout)) {
        services_.costs.set_measured(costs.get());
    }
}

Session::~Session() {
    idle_work_.activity->close();
    resources_->store.lock().use_short_timeout();
    try {
        for (auto &[sequence, slot] : slots_) {
            log_unless_ended(slot);
        }
        slots_.clear();
        flush(kNoTimeout);
    } catch (const std::exception &error) {
        warn("visits not recorded: ", error.what());
    }
    resources_->is_closed = true;
    const auto &shared_store = resources_->store_options.shared;
    if (shared_store && shared_store->calls_host()) {
        services_.fetches.wait_for_all();
    }
    resources_->background.wait(kMinReadTimeout); // all have been told to stop, and only the disk can hold one up
}

void Session::require_draft_allowed(size_t n_draft_sequences) const {
    // A host with callbacks does not say how many sequences it uses.
    const size_t n_needed = target_.evaluator ? target_.engine->sizes().n_sequences : 1;
    if (draft_model_ || !slots_.empty() || n_draft_sequences < n_needed) {
        fail(KVSEQ_ERR_ARGUMENT, "attach one draft, with all of the target's sequences, before any prompt");
    }
}

void Session::attach_draft(HostContext draft_model) {
    const Digest weights = files_.of(draft_model.model.path, "draft model");
    if (draft_model.engine->format().has_own_state) {
        draft_model_ = std::move(draft_model);
        scopes_.set_draft_model(*draft_model_);
    }
    if (resources_->options.predictor == Predictor::draft &&
        !resources_->profiles.current(scopes_.attached_identity().profile_keys(weights))) {
        warn("the draft predictor is not used until you run `kvseq calibrate -m MODEL -md DRAFT`");
    }
}

std::shared_ptr<const PrefixCache> Session::attached_cache() {
    return scopes_.find_or_add(attached_options(), /*sequence=*/0)->target_cache;
}

Session::Slot &Session::slot_of(SeqId sequence) {
    const auto is_in = [&](const HostContext &context) {
        return sequence >= 0 && static_cast<size_t>(sequence) < context.engine->sizes().n_sequences;
    };
    if (!is_in(target_) || (draft_model_ && !is_in(*draft_model_))) {
        fail(KVSEQ_ERR_ARGUMENT, "the context has no sequence ", sequence); // llama.cpp would abort
    }
    return slots_[sequence];
}

Session::Slot &Session::slot_with_request(SeqId sequence) {
    Slot &slot = slot_of(sequence);
    if (!slot.request) {
        fail(KVSEQ_ERR_ARGUMENT, "no prompt has begun in sequence ", sequence);
    }
    return slot;
}

void Session::set_projector(const Path &path, const std::string &settings) {
    projector_ = {};
    // Unlike the model, a projector may be loaded again from a file that has changed.
    FileDigests files(resources_->store, [this](const store::Record &record) { queue_digest(record); });
    projector_ = name_projector(files.of(path, "projector"), settings);
}

Tokens Session::add_medium(SeqId sequence, const kvseq_medium &description) {
    Slot &slot = slot_of(sequence);
    if (!projector_) {
        fail(KVSEQ_ERR_ARGUMENT, "set the projector before adding a medium");
    }
    Medium medium = name_medium(projector_, description);
    require_restorable(medium, target_);
    if (draft_model_) {
        require_restorable(medium, *draft_model_);
    }
    return slot.media.emplace_back(std::move(medium)).tokens;
}

void Session::place_media(SeqId sequence, const Prompt &prompt) {
    std::vector<Medium> &media = slot_of(sequence).media;
    const Positions positions(prompt.tokens, media);
    media = positions.media();
    target_.engine->set_positions(sequence, positions);
    if (draft_model_) {
        draft_model_->engine->set_positions(sequence, positions);
    }
}

Tokens Session::retokenize(SeqId sequence, const Tokens &prompt, const std::optional<RequestOptions> &options) {
    slot_of(sequence);
    return retokenizer_.retokenize(prompt, *scopes_.find_or_add(options.value_or(attached_options()), sequence),
                                   services_);
}

void Session::begin(SeqId sequence, Prompt prompt, size_t n_held, const std::optional<RequestOptions> &options) {
    Slot &slot = slot_of(sequence);
    if (n_held > prompt.size()) {
        fail(KVSEQ_ERR_ARGUMENT, "more tokens are held than the prompt has");
    }
    place_media(sequence, prompt);
    const RequestOptions chosen = options ? *options : attached_options();
    Request::Start start;
    start.prompt = std::move(prompt);
    start.n_held = n_held;
    if (slot.request) {
        start.n_exact = slot.request->n_exact();
        start.n_from_store = slot.request->n_from_store();
    }
    start.n_exact = std::exchange(slot.n_exact, std::nullopt).value_or(start.n_exact);

    log_unless_ended(slot);
    slot.request.reset();
    slot.draft_length = {};
    slot.scope = scopes_.find_or_add(chosen, sequence);
    if (chosen.reuse_edits) {
        start.approximate_cache = slot.scope->approximate_cache;
    }
    const bool has_tokens = !start.prompt.empty();
    std::optional<CachedSequence> draft_sequence;
    if (draft_model_) {
        draft_sequence.emplace(sequence_in(*draft_model_, sequence, slot.scope->draft_cache));
    }
    slot.request.emplace(services_, sequence_in(target_, sequence, slot.scope->target_cache), std::move(draft_sequence),
                         std::move(start));
    slot.has_ended = !has_tokens;
    if (services_.access_log.size() >= kMaxUnwrittenVisits) {
        queue_access_log();
    }
}

kvseq_step Session::advance(SeqId sequence, size_t n_held, double seconds) {
    return slot_with_request(sequence).request->advance(n_held, seconds);
}

void Session::save_progress(SeqId sequence, size_t n_held) {
    Slot &slot = slot_with_request(sequence);
    try {
        if (!slot.has_ended && slot.request->save_progress(n_held)) {
            note_save();
        }
    } catch (const std::exception &error) {
        warn("not stored: ", error.what());
    }
}

Json Session::end(SeqId sequence) {
    Slot &slot = slot_of(sequence);
    return std::exchange(slot.has_ended, true) ? Json::object() : slot.request->outcome().record();
}

Json Session::log_request(const Json &record) {
    const Json complete = complete_request(record, resources_->store.config().clock(), target_.facts.name);
    services_.access_log.add_request(complete);
    queue_access_log();
    return {{"line", summarize_request(complete)}, {"counters", count_request(complete)}};
}

// For a host that does not call kvseq_end().
void Session::log_unless_ended(Slot &slot) {
    if (!std::exchange(slot.has_ended, true) && slot.request->is_prefilling()) {
        const Json record = slot.request->outcome().record();
        services_.access_log.add_request(
            complete_request(record, resources_->store.config().clock(), target_.facts.name));
    }
}

void Session::note_save() {
    has_saved_since_flush_ = true;
    queue([activity = idle_work_.activity](const std::atomic<bool> &) { activity->note_change(); });
}

void Session::save(SeqId sequence, const Prompt &evaluated) {
    const Engine &engine = *target_.engine;
    if (!slot_of(sequence).request) {
        // The host has evaluated tokens without kvseq_begin(). A prompt of placeholders keeps them all in the sequence.
        const size_t n_held = engine.length(sequence);
        begin(sequence, Prompt{Tokens(n_held)}, n_held);
        end(sequence);
    }
    Slot &slot = slot_with_request(sequence);
    if (evaluated.empty()) {
        slot.request->save({});
        return;
    }
    if (engine.length(sequence) < evaluated.size() || !engine.starts_at_zero(sequence)) {
        slot.request->save({});
        fail(KVSEQ_ERR_ARGUMENT, "sequence ", sequence, " does not hold the ", evaluated.size(), " tokens to be saved");
    }
    if (engine.positions(sequence).count_named(evaluated.tokens) < evaluated.size()) {
        fail(KVSEQ_ERR_ARGUMENT, "a medium is cut short, or was not added to the prompt");
    }
    try {
        log_unless_ended(slot);
        queue_access_log(); // first, so that eviction knows of the visits
        slot.scope->trie_drafter.learn(evaluated.prefix(slot.request->n_exact()), slot.request->n_known());
        slot.scope->remember(evaluated.tokens);
        slot.request->save(evaluated.tokens);
        note_save();
    } catch (const std::exception &error) {
        warn("not stored: ", error.what());
    }
}

Tokens Session::draft(SeqId sequence, const Tokens &tokens, size_t max_tokens) {
    Slot &slot = slot_with_request(sequence);
    return slot.scope->trie_drafter.propose(slot.scope->target_cache, tokens, max_tokens, slot.draft_length);
}

void Session::set_idle(bool is_idle) {
    idle_work_.activity->set_idle(is_idle);
    if (is_idle) {
        std::call_once(starts_idle_work_, [&] { resources_->background.start(idle_work_); });
    }
}

void Session::flush(double seconds) {
    const Deadline deadline(seconds);
    for (auto &[sequence, slot] : slots_) {
        if (slot.request && slot.request->is_prefilling()) {
            log_unless_ended(slot);
        }
    }
    queue_access_log();
    if (has_saved_since_flush_) {
        has_saved_since_flush_ = false;
        queue_deferred_checkpoints(store::kMinCheckpointGap);
    }
    services_.saves.flush(deadline);
}

void Session::confirm(const Prompt &prompt, bool pin) {
    queue_deferred_checkpoints(/*min_gap=*/1);
    flush(kNoTimeout);

    // With checkpoints, a repeat of the prompt is restored from the one before its last token.
    const bool needs_checkpoint = !can_rewind() && resources_->options.level != Level::replay;
    const Tokens wanted = needs_checkpoint ? prompt.prefix(prompt.size() - 1) : prompt.tokens;
    const CacheHit stored = stored_part(*attached_cache(), wanted);
    if (stored.checkpoint && resources_->deferred_checkpoints.find(stored.checkpoint->id)) {
        fail(KVSEQ_ERR_IO, "the store did not take the prompt's last checkpoint");
    }
    if (stored.length() < wanted.size()) {
        fail(KVSEQ_ERR_IO, "only ", stored.length(), " of the prompt's ", prompt.size(), " tokens are stored");
    }
    if (pin && !wanted.empty()) {
        store::pin(resources_->store, stored.last_record(), /*pinned=*/true);
    }
}

// ---- Writes that hold no state, and so need no room in the queue ----

void Session::queue(SaveQueue::Work work) {
    SaveQueue::Job job;
    job.work = std::move(work);
    services_.saves.push(std::move(job));
}

void Session::queue_digest(const store::Record &record) {
    queue([store = resources_->store, record](const std::atomic<bool> &stop) {
        FileDigests::write_record(store.until(stop), record);
    });
}

void Session::queue_access_log() {
    std::vector<store::Visit> visits = services_.access_log.take();
    if (visits.empty()) {
        return;
    }
    services_.costs.measured().add_to(visits.back(), scopes_.attached_identity().weights);
    queue([resources = resources_, visits = std::move(visits)](const std::atomic<bool> &stop) {
        compress_to_make_room(*resources, /*record_bytes=*/0, stop); // The last writer may have had a higher cap.
        resources->store.until(stop).record(visits);
    });
}

void Session::queue_deferred_checkpoints(uint32_t min_gap) {
    queue([resources = resources_, min_gap](const std::atomic<bool> &stop) {
        compress_to_make_room(*resources, resources->deferred_checkpoints.bytes(), stop);
        resources->deferred_checkpoints.write(resources->store.until(stop), min_gap);
    });
}

} // namespace kvseq
