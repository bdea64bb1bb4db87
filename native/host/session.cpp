#include "host/session.h"

#include "base/log.h"
#include "host/values.h"
#include "store/inventory.h"

namespace kvseq::host {
namespace {

using store::Match;
using store::Record;

constexpr size_t kLeastTimedTokens = 128; // fewer are mostly overhead
constexpr double kUsualSpeedup = 15;      // of restoring over prefill, until both are measured
constexpr double kNegligibleSeconds = 0.005;
constexpr int kMostRetries = 4; // each means that another writer changed the path meanwhile
constexpr size_t kMostPendingVisits = 64;
// Coded and written at a time. This bounds a save's working memory, and what is lost if it is cut off.
// Less would weaken the quantizer's error feedback below what calibration measured.
constexpr size_t kSaveTokens = 2048;

std::vector<codec::Piece> pieces_of(const std::vector<Record> &records, const Match &match) {
    std::vector<codec::Piece> pieces;
    auto link = match.path.end() - static_cast<ptrdiff_t>(records.size());
    for (const Record &record : records) {
        const auto count = static_cast<uint32_t>(record.header.tokens.size());
        pieces.push_back({link->begin, count, link->end - link->begin, record.payload});
        ++link;
    }
    return pieces;
}

// Appends a record for tokens[begin, end) to a chain that hangs from `match`.
void extend(std::vector<Record> &chain, const Digest &root, const Match &match, const Tokens &tokens, uint32_t begin,
            uint32_t end, Record record) {
    record.header.parent = !chain.empty() ? chain.back().header.id : match.path.empty() ? root : match.path.back().id;
    record.header.begin = begin;
    record.header.tokens.assign(tokens.begin() + begin, tokens.begin() + end);
    record.name();
    chain.push_back(std::move(record));
}

} // namespace

Session::Session(const Settings &settings, llama_context *context, const llama_context_params &params)
    : settings_(settings), context_(context), store_(settings.store()),
      facts_(ModelFacts::read(settings.model, params.rope_freq_base, params.rope_freq_scale)),
      identity_(settings, facts_, params), root_(identity_, facts_, settings.model, Probe(context)),
      profiles_(settings) {
    if (settings.kl) {
        fail(KVSEQ_ERR_ARGUMENT, "a cache takes a level, not a KL");
    }
    if (!settings.profile.empty()) {
        profiles_.current(identity_.profile_key());
    }
    try {
        root_.find_or_add(store_);
        prefill_cost_ = store_.number("prefill:" + identity_.weights.hex());
        restore_cost_ = store_.number("restore:" + identity_.weights.hex());
    } catch (const Error &error) {
        warn("the cache is not usable: ", error.what());
    }
}

Session::~Session() {
    try {
        flush();
    } catch (const std::exception &error) {
        warn("visits not recorded: ", error.what());
    }
}

void Session::check_sequence(int32_t sequence) const {
    if (sequence < 0 || static_cast<uint32_t>(sequence) >= api().llama_n_seq_max(context_)) {
        fail(KVSEQ_ERR_ARGUMENT, "the context has no sequence ", sequence); // llama.cpp would abort
    }
}

Match Session::lookup(const Tokens &tokens) {
    const auto root = root_.find(store_);
    return root ? lookup(*root, tokens) : Match();
}

Match Session::lookup(const Digest &root, const Tokens &tokens) {
    Match match = store_.match(root, tokens, can_rewind() ? settings_.level : Level::tokens);
    if (!can_rewind()) {
        const auto snapshot = store_.snapshot(match);
        match.cut(snapshot ? snapshot->begin : 0);
        if (snapshot) {
            match.path.push_back({snapshot->id, {}, snapshot->level, snapshot->begin, snapshot->begin});
        }
    }
    Digest checked;
    for (const store::Link link : match.path) {
        if (link.profile && link.profile != checked && !profiles_.has(link.profile)) {
            warn("dropping entries whose profile ", link.profile.hex(), " is missing or damaged");
            match.cut(link.begin);
            store_.erase(link.id);
            break;
        }
        checked = link.profile;
    }
    return match;
}

std::vector<Record> Session::read_path(Match &match, size_t from) const {
    std::vector<Record> records;
    for (const store::Link link : match.path) {
        if (link.end <= from) {
            continue;
        }
        auto record = store_.read(link.id);
        if (!record || record->header.end() < link.end) {
            match.cut(link.begin);
            break;
        }
        records.push_back(std::move(*record));
    }
    return records;
}

bool Session::worth_restoring(size_t n_stored, size_t n_held) {
    if (n_stored <= n_held) {
        return false;
    }
    // A restore replaces the whole sequence, so it pays for the tokens held too.
    const auto gained = static_cast<double>(n_stored - n_held), decoded = static_cast<double>(n_stored);
    if (prefill_cost_ == 0 || restore_cost_ == 0) {
        return gained * kUsualSpeedup >= decoded;
    }
    if (decoded * restore_cost_ <= gained * prefill_cost_ + kNegligibleSeconds) {
        return true;
    }
    restore_cost_ *= n_held ? 1 : 0.5; // one slow restore must not rule out all later ones
    return false;
}

Buffer<uint8_t> Session::rebuild(int32_t sequence, const Tokens &tokens, Match &match) {
    Pool pool(settings_.n_threads);
    if (!can_rewind()) {
        const auto record = store_.read(match.path.back().id);
        return record ? codec::decode_opaque(record->payload, pool) : Buffer<uint8_t>();
    }
    const std::vector<Record> records = read_path(match, 0);
    if (records.empty()) {
        return {};
    }
    state::Layout layout = *root_.probe().layout;
    layout.head = state::Head::sequence_buffer(sequence);
    layout.sequence = sequence;
    layout.n_tokens = match.length();
    layout.cells.clear();
    state::Built built = state::build(layout);
    add_converter(built.kv);
    codec::decode(pieces_of(records, match), tokens, built.kv, profiles_.source(), pool);
    return std::move(built.bytes);
}

size_t Session::restore(int32_t sequence, const Tokens &prompt, size_t n_held) {
    check_sequence(sequence);
    if (n_held > prompt.size()) {
        fail(KVSEQ_ERR_ARGUMENT, "more tokens are held than the prompt has");
    }
    const size_t most = std::min<size_t>(prompt.size(), api().llama_n_ctx_seq(context_));
    const Tokens tokens(prompt.begin(), prompt.begin() + static_cast<ptrdiff_t>(most ? most - 1 : 0));
    size_t n_ready = n_held;
    store::Visit visit;
    Match match;
    try {
        if (queue_.pending_prefix(tokens) >= n_held + kLeastTimedTokens) {
            queue_.flush(); // far sooner done than prefilling what it holds
        }
        match = lookup(tokens);
        visit.path = match.path;
        if (worth_restoring(match.length(), n_held)) {
            queue_.make_room(can_rewind() ? match.length() * root_.probe().layout->shape.token_bytes() : 0, {}, false);
            const Stopwatch restoring;
            const Buffer<uint8_t> state = rebuild(sequence, tokens, match);
            if (state.size() && match.length() > n_held) {
                n_ready = 0;
                if (!set_state(context_, sequence, state.view())) {
                    fail(KVSEQ_ERR_LLAMA, "llama.cpp refused the state", llama_complaint());
                }
                n_ready = match.length();
                const double seconds = restoring.seconds(), gained = static_cast<double>(n_ready - n_held);
                restore_cost_ = n_ready >= kLeastTimedTokens ? seconds / static_cast<double>(n_ready) : restore_cost_;
                visit.add = {{"tokens_restored", gained},
                             {"seconds_saved", std::max(0.0, gained * prefill_cost_ - seconds)}};
            }
        }
    } catch (const std::exception &error) {
        warn("not restored: ", error.what());
        // Sound records that do not decode would fail every time, and keep good ones from being stored.
        const auto *known = dynamic_cast<const Error *>(&error);
        if (known && known->status() == KVSEQ_ERR_FORMAT && !match.path.empty()) {
            queue_.push({}, {}, [this, id = match.path[0].id](auto &&...) { store_.erase(id); });
        }
    }
    if (n_ready > n_held || n_held * 2 < tokens.size()) { // otherwise the context itself had most of it
        visit.add[n_ready > n_held ? "hits" : "misses"] = 1;
    }
    visits_.push_back(std::move(visit));
    if (visits_.size() >= kMostPendingVisits) {
        queue_visits();
    }
    return n_ready;
}

void Session::note_prefill(size_t n_tokens, double seconds) {
    if (n_tokens >= kLeastTimedTokens && seconds > 0 && seconds < 1e9) {
        prefill_cost_ = seconds / static_cast<double>(n_tokens);
    }
}

void Session::queue_visits() {
    if (visits_.empty()) {
        return;
    }
    visits_.back().set = {{"prefill:" + identity_.weights.hex(), prefill_cost_},
                          {"restore:" + identity_.weights.hex(), restore_cost_}};
    queue_.push({}, {}, [this, visits = std::exchange(visits_, {})](auto &&...) { store_.record(visits); });
}

void Session::save(int32_t sequence, Tokens tokens) {
    check_sequence(sequence);
    if (tokens.empty()) {
        return;
    }
    llama_memory_t memory = api().llama_get_memory(context_);
    const size_t n_held = api().llama_memory_seq_pos_max(memory, sequence) + 1;
    if (can_rewind() ? n_held < tokens.size() || api().llama_memory_seq_pos_min(memory, sequence) != 0
                     : n_held != tokens.size()) {
        fail(KVSEQ_ERR_ARGUMENT, "sequence ", sequence, " does not hold the ", tokens.size(), " tokens to be saved");
    }
    if (*std::min_element(tokens.begin(), tokens.end()) < 0) {
        fail(KVSEQ_ERR_ARGUMENT, "a prompt with media is no function of its tokens");
    }
    try {
        queue_visits(); // first, so that eviction knows of them
        if (lookup(tokens).length() == tokens.size()) {
            return;
        }
        queue_.make_room(api().llama_state_seq_get_size(context_, sequence), tokens, can_rewind());
        queue_.push(std::move(tokens), copy_state(context_, sequence),
                    [this](const Tokens &saved, View state, const std::atomic<bool> &stop) {
                        store_state(saved, state, stop);
                    });
    } catch (const std::exception &error) {
        warn("not stored: ", error.what());
    }
}

void Session::store_state(const Tokens &tokens, View state, const std::atomic<bool> &stop) {
    std::optional<state::Kv> kv = can_rewind() ? state::parse(state).kv : std::nullopt;
    if (can_rewind() && (!kv || kv->n_tokens < tokens.size())) {
        fail(KVSEQ_ERR_LLAMA, "the sequence has gaps or repeated positions");
    }
    if (kv) {
        add_converter(*kv);
    }
    Pool pool(settings_.n_threads);
    uint64_t written = 0;
    for (int retries = 0; retries <= kMostRetries && !stop;) {
        const auto root = root_.find_or_add(store_);
        auto outcome = store::Store::Outcome::full;
        if (root) {
            const auto chain =
                kv ? next_chunks(*root, tokens, *kv, pool, stop) : snapshot_records(*root, tokens, state, pool);
            if (chain.empty()) {
                return;
            }
            outcome = store_.append(chain, written);
            if (outcome == store::Store::Outcome::stored && chain.back().header.end() == tokens.size()) {
                return;
            }
            for (const Record &record : chain) {
                written += record.payload.size();
            }
        }
        if (outcome == store::Store::Outcome::full) {
            if (!std::exchange(said_full_, true)) {
                warn("a prompt does not fit in the cache, and is stored in part at most; raise KVSEQ_MAX_SIZE or unpin "
                     "entries");
            }
            return;
        }
        retries += outcome == store::Store::Outcome::stale;
    }
}

std::vector<Record> Session::next_chunks(const Digest &root, const Tokens &tokens, const state::Kv &kv, Pool &pool,
                                         const std::atomic<bool> &stop) {
    Match match;
    std::vector<Record> earlier;
    for (size_t expected = SIZE_MAX, tries = 0; match.length() != expected; ++tries) {
        if (tries > kMostRetries) {
            fail(KVSEQ_ERR_IO, "the entries that it continues cannot be read");
        }
        match = lookup(root, tokens);
        expected = match.length();
        if (expected == tokens.size()) {
            return {};
        }
        earlier = read_path(match, expected / codec::kSegmentTokens * codec::kSegmentTokens);
    }

    codec::Recipe recipe{settings_.level, nullptr, 0, geometry_of(facts_)};
    if (settings_.level != Level::lossless) {
        use_profile(recipe, profiles_.current(identity_.profile_key()));
        if (!recipe.profile && recipe.is_lossy(kv)) {
            suggest_calibration(store_, identity_.profile_key());
        }
    }
    std::vector<Record> chain;
    const auto end = static_cast<uint32_t>(std::min(tokens.size(), round_up(match.length() + 1, kSaveTokens)));
    for (codec::Coded &coded :
         codec::encode(kv, tokens, pieces_of(earlier, match), match.length(), end, recipe, pool, &stop)) {
        Record record;
        // However it is coded, it may have been computed on whatever this session restored.
        record.header.level = settings_.level;
        record.header.profile = codec::profile_of(coded.payload);
        record.header.raw_bytes = coded.count * kv.shape.token_bytes();
        record.payload = std::move(coded.payload);
        extend(chain, root, match, tokens, coded.begin, coded.begin + coded.count, std::move(record));
    }
    return chain;
}

std::vector<Record> Session::snapshot_records(const Digest &root, const Tokens &tokens, View state, Pool &pool) {
    const auto end = static_cast<uint32_t>(tokens.size());
    const Match match = store_.match(root, tokens, Level::tokens);
    if (const auto existing = store_.snapshot(match); existing && existing->begin == end) {
        return {};
    }
    std::vector<Record> chain;
    if (match.length() < end) {
        Record edge;
        edge.header.level = Level::tokens;
        extend(chain, root, match, tokens, match.length(), end, edge);
    }
    Record snapshot;
    snapshot.header.kind = store::Kind::snapshot;
    snapshot.header.raw_bytes = state.size;
    snapshot.payload = codec::encode_opaque(state, pool);
    extend(chain, root, match, tokens, end, end, std::move(snapshot));
    return chain;
}

void Session::flush() {
    queue_visits();
    queue_.flush();
}

void Session::confirm(const Tokens &tokens, bool pin) {
    flush();
    const Match match = lookup(tokens);
    if (match.length() < tokens.size()) {
        fail(KVSEQ_ERR_IO, "only ", match.length(), " of the prompt's ", tokens.size(), " tokens are stored");
    }
    if (pin && !tokens.empty()) {
        store::pin(store_, match.path.back().id, true);
    }
}

} // namespace kvseq::host
