#include "cache/save.h"

#include "cache/record_check.h"
#include "cache/stored_draft.h"
#include "codec/checkpoint.h"
#include "codec/lossy_v1/reference_rows.h"
#include "model/geometry.h"
#include "store/admission.h"
#include "store/branches.h"
#include "store/checkpoints.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

using store::Match;
using store::Record;
using Chain = std::vector<Record>;

constexpr int kMostRetries = 4; // each means that another writer changed the path meanwhile
// Coded and written at a time. This bounds a save's working memory, and what is lost if it is cut off.
// Less would weaken the quantizer's error feedback below what calibration measured.
constexpr size_t kSaveTokens = 2048;

class Saver {
  public:
    Saver(const PrefixCache &cache, const Save &save, const std::atomic<bool> &stop)
        : cache_(cache), store_(cache.resources.store.until(stop)), save_(save), stop_(stop),
          pool_(cache.resources.settings.n_threads) {
        if (save.attention.size()) {
            kv_ = state::parse(save.attention.view(), cache.probe().layout->shape.has_values()).kv;
            if (!kv_ || kv_->shape != cache.probe().layout->shape || kv_->end() < save.tokens.size()) {
                fail(KVSEQ_ERR_LLAMA, "the sequence has gaps or repeated positions");
            }
            add_converter(*kv_);
        }
    }

    void run() {
        append_all(
            [&](const Digest &root) { return cache_.level() == Level::replay ? bare_edge(root) : next_chunks(root); });
        for (const Checkpoint &checkpoint : save_.checkpoints) {
            append_all([&](const Digest &root) { return checkpoint_record(root, checkpoint); });
        }
        if (const auto root = save_.checkpoints.empty() ? std::nullopt : cache_.root.find(store_)) {
            // Answers before this save's first new token were dealt with when they were replaced.
            const store::Turns turns{std::max(first_message_end(), begin_), static_cast<uint32_t>(save_.last_user_end),
                                     [&](int32_t token) { return save_.message_ends.count(token) != 0; }};
            store::thin_checkpoints(store_, cache_.match(*root, save_.tokens, cache_.level()), turns);
        }
    }

  private:
    // Past the tokens, if none ends.
    uint32_t first_message_end() const {
        const Tokens &tokens = save_.tokens;
        return std::find_first_of(tokens.begin(), tokens.end(), save_.message_ends.begin(), save_.message_ends.end()) -
               tokens.begin() + 1;
    }

    // A new chat goes on from the system prompt, a repeat from the prompt, and the next turn from the answer.
    std::vector<uint32_t> likely_ends(uint32_t begin) const {
        constexpr uint32_t kLeastApart = 8;
        const auto last = static_cast<uint32_t>(save_.tokens.size());
        std::vector<uint32_t> ends{begin};
        for (const uint32_t end : {first_message_end(), static_cast<uint32_t>(save_.n_prompt)}) {
            if (end > ends.back() && end + kLeastApart <= last) {
                ends.push_back(end);
            }
        }
        ends.push_back(last);
        return ends;
    }

    // Appends a record for positions [begin, end) to a chain that hangs from `match`.
    void extend(Chain &chain, const Digest &root, const Match &match, uint32_t begin, uint32_t end,
                Record record) const {
        record.header.parent = !chain.empty()       ? chain.back().header.id
                               : match.path.empty() ? root
                                                    : match.path.back().id;
        record.header.begin = begin;
        record.header.tokens.assign(save_.tokens.begin() + begin, save_.tokens.begin() + end);
        record.name();
        record.header.id = store_.unused_name(record.header.id); // a newer kvseq's record may have it
        chain.push_back(std::move(record));
    }

    Digest key_at(size_t position) const { return store::prefix_key(cache_.root.name(), save_.tokens, position); }

    // The keys of all that it would have stored from that position on; at 0, that includes the root.
    std::vector<Digest> keys_from(size_t first) const {
        std::set<size_t> ends{save_.tokens.size()};
        for (size_t end = round_up(first, codec::kChunkTokens); end < save_.tokens.size(); end += codec::kChunkTokens) {
            ends.insert(end);
        }
        for (const Checkpoint &checkpoint : save_.checkpoints) {
            ends.insert(checkpoint.position);
        }
        std::vector<Digest> keys;
        std::transform(ends.begin(), ends.end(), std::back_inserter(keys), [&](size_t end) { return key_at(end); });
        return keys;
    }

    // Stores what `next` makes, until that is nothing.
    void append_all(const std::function<Chain(const Digest &root)> &next) {
        Digest contested; // the edge on which the last try met a rival
        for (int retries = 0; retries <= kMostRetries && !stop_;) {
            const auto root = cache_.root.find_or_add(store_);
            if (!root) {
                throw store_.refuse(keys_from(0));
            }
            store::Offer offer{next(*root), {}, written_};
            if (offer.records.empty()) {
                return;
            }
            const store::Header &first = offer.records.front().header, &last = offer.records.back().header;
            offer.has_rivals = first.edge() == contested; // a rival that no match finds is of no use to this process
            bool has_base = false;
            for (const Record &record : offer.records) {
                offer.keys.push_back(key_at(record.header.end()));
                has_base |= bool(record.header.base);
            }
            switch (store_.append(offer)) {
            case store::Store::Outcome::full:
                if (!has_base) {
                    throw store_.refuse(keys_from(first.begin));
                }
                may_depend_ = false; // so that the base can give way
                break;
            case store::Store::Outcome::stale:
                contested = first.edge();
                ++retries;
                break;
            case store::Store::Outcome::stored:
                for (const Record &record : offer.records) {
                    written_ += record.payload.size();
                }
                if (last.tokens.empty() || last.end() == save_.tokens.size()) {
                    return;
                }
            }
        }
    }

    // A record that cannot be read now may be read later, so its tokens are not stored a second time.
    Match stored_path(const Digest &root, const Tokens &tokens) const {
        Match match = cache_.match(root, tokens, cache_.level());
        if (match.met_unreadable && match.length() < tokens.size()) {
            fail(KVSEQ_ERR_IO, "the entries that it continues cannot be read");
        }
        return match;
    }

    Chain bare_edge(const Digest &root) {
        const Match match = stored_path(root, save_.tokens);
        Chain chain;
        if (match.length() < save_.tokens.size()) {
            begin_ = std::min(begin_, match.length());
            Record edge;
            edge.header.level = Level::replay;
            extend(chain, root, match, match.length(), save_.tokens.size(), edge);
        }
        return chain;
    }

    // Sets the recipe's base to the stored sequence that aligns best, and returns the last chunk that is read of it.
    Digest choose_base(const Digest &root, const Match &match, size_t end, codec::EncodeParams &encode_params) const {
        codec::Alignment best;
        Match path;
        for (const Match &other :
             store::neighbours(store_, root, match, encode_params.level, end + codec::kChunkTokens)) {
            const codec::Alignment found =
                codec::align(save_.tokens, match.length(), end, store::tokens_of(store_, other.path));
            const Digest profile = encode_params.profile ? encode_params.profile->id : Digest();
            const store::Link &last = other.path.back(); // only a chunk coded alike can serve
            if (found.n_twins > best.n_twins && last.profile == profile && last.level == encode_params.level) {
                best = found;
                path = other;
            }
        }
        path.cut(best.base_end);
        encode_params.base = best.n_twins ? cache_.read_base(path, best.base_begin) : nullptr;
        return encode_params.base ? path.path.back().id : Digest();
    }

    // The draft's path, as far as it goes past `begin` and the recipe can be changed to one that reads it.
    Match choose_draft(uint32_t begin, uint32_t end, codec::EncodeParams &encode_params) const {
        const PrefixCache &draft = *save_.draft;
        const auto root = draft.root.find(store_);
        Match path = root ? draft.match(*root, first_of(save_.tokens, end), draft.level()) : Match();
        codec::EncodeParams mapped = encode_params;
        use_profile(mapped, cache_.resources.profiles.current(cache_.identity.profile_keys(draft.identity.weights)));
        if (path.length() <= begin || !mapped.profile || !mapped.is_lossy(*kv_) || !draft.probe().layout ||
            draft.probe().layout->shape != draft_shape(*mapped.profile)) {
            return {};
        }
        encode_params = std::move(mapped);
        return path;
    }

    Chain next_chunks(const Digest &root) {
        const Tokens &tokens = save_.tokens;
        Match match;
        LoadedChunks earlier;
        for (int tries = 0; tries == 0 || std::max(earlier.end(), codec::segment_of(match.length())) < match.length();
             ++tries) {
            if (tries > kMostRetries) {
                fail(KVSEQ_ERR_IO, "the entries that it continues cannot be read");
            }
            match = stored_path(root, tokens);
            if (match.length() == tokens.size() || !kv_ || match.length() < kv_->begin) {
                return {}; // in the last case, what it continues has been evicted since
            }
            if (cache_.level() == Level::lossless) {
                break; // it predicts from no earlier chunk
            }
            earlier = cache_.read(match, match.length(), match.length());
        }

        auto end = static_cast<uint32_t>(std::min(tokens.size(), round_up(match.length() + 1, kSaveTokens)));
        codec::EncodeParams encode_params = cache_.encode_params();
        begin_ = std::min(begin_, match.length());
        encode_params.ends = likely_ends(begin_);
        const bool may_depend = cache_.level() != Level::lossless && may_depend_;
        const bool tries_delta = may_depend && cache_.resources.settings.makes_deltas && encode_params.is_lossy(*kv_);
        const Digest base = tries_delta ? choose_base(root, match, end, encode_params) : Digest();
        const Match draft =
            may_depend && save_.draft && !base ? choose_draft(match.length(), end, encode_params) : Match();
        state::Built drafted;
        codec::SideInformation side_information;
        if (draft.length()) {
            end = draft.length();
            const store::Link whole{{}, {}, draft.path.back().id, {}, match.length(), end};
            drafted = reconstruct_draft(cache_, *encode_params.profile, {whole}, tokens, pool_, stop_);
            side_information.kv = drafted.kv;
            encode_params.side_information = &side_information;
        }
        if (!encode_params.profile && encode_params.is_lossy(*kv_) && save_.can_calibrate) {
            suggest_calibration(store_, cache_.identity.profile_key());
        }
        std::vector<codec::EncodedChunk> chunks;
        try {
            chunks = codec::encode(*kv_, tokens, earlier.chunks, match.length(), end, encode_params, pool_, &stop_);
        } catch (const Error &error) { // it decodes what it predicts from
            if (error.status() == KVSEQ_ERR_FORMAT && cache_.check(match, match.length(), match.length())) {
                cache_.check(store_.path_through(base), 0, SIZE_MAX);
            }
            throw;
        }
        Chain chain;
        for (codec::EncodedChunk &coded : chunks) {
            Record record;
            // However it is coded, it may have been computed on whatever this session restored.
            record.header.level = cache_.level();
            record.header.profile = codec::profile_of(coded.payload);
            record.header.base = codec::Payload::read(coded.payload).base_end ? base : Digest();
            for (const store::Link &link : draft.path) {
                record.header.base = link.begin < coded.begin + coded.count ? link.id : record.header.base;
            }
            record.header.raw_bytes = coded.count * kv_->shape.token_bytes();
            record.payload = std::move(coded.payload);
            extend(chain, root, match, coded.begin, coded.begin + coded.count, std::move(record));
        }
        return chain;
    }

    Bytes encode(const Checkpoint &checkpoint, const std::optional<store::Row> &before) {
        const View bytes = checkpoint.state.view();
        const auto &layout = cache_.probe().window;
        state::Parsed window = layout ? state::parse(bytes, layout->shape.has_values()) : state::Parsed();
        if (!window.kv || cache_.level() == Level::lossless) {
            return codec::encode_checkpoint(bytes, {}, {}, {}, {}, pool_);
        }
        add_converter(*window.kv);
        const auto earlier = before && before->begin > window.kv->begin
                                 ? cache_.read_checkpoint(before->id, record_check(cache_.resources.profiles))
                                 : std::nullopt;
        return codec::encode_checkpoint(bytes, window, save_.tokens, cache_.encode_params(),
                                        earlier ? earlier->payload : View(), pool_);
    }

    Chain checkpoint_record(const Digest &root, const Checkpoint &checkpoint) {
        const uint32_t at = checkpoint.position;
        const Match match = stored_path(root, first_of(save_.tokens, at));
        const auto existing = cache_.checkpoint(match);
        Chain chain;
        if (match.length() == at && !(existing && existing->begin == at)) {
            Record record;
            record.header.kind = store::Kind::snapshot;
            record.header.level = cache_.checkpoint_level();
            record.header.raw_bytes = checkpoint.state.size();
            record.payload = encode(checkpoint, existing);
            record.header.profile = codec::profile_of_checkpoint(record.payload);
            extend(chain, root, match, at, at, std::move(record));
            if (store::may_defer(store_, match, chain.front())) {
                defer(root, match, std::move(chain.front()));
                return {};
            }
        }
        return chain;
    }

    void defer(const Digest &root, const Match &path, Record checkpoint) const {
        store::DeferredCheckpoints::Conversation conversation{root, save_.tokens};
        conversation.n_settled = settled_length();
        conversation.last_user_end = save_.last_user_end;
        conversation.checkpoints = {{std::make_shared<Record>(std::move(checkpoint)), key_at(path.length()), path}};
        cache_.resources.deferred.add(store_, std::move(conversation));
    }

    // A template may render anew all after the user's last message, and whatever follows the prompt's messages.
    size_t settled_length() const {
        if (save_.last_user_end > 0) {
            return save_.last_user_end;
        }
        for (size_t end = save_.n_prompt; end > 0; --end) {
            if (save_.message_ends.count(save_.tokens[end - 1])) {
                return end;
            }
        }
        return save_.n_prompt;
    }

    const PrefixCache &cache_;
    const store::Store store_;
    const Save &save_;
    const std::atomic<bool> &stop_;
    Pool pool_;
    std::optional<state::Kv> kv_;
    bool may_depend_ = cache_.resources.settings.may_depend; // on a base or a draft
    uint64_t written_ = 0;
    uint32_t begin_ = UINT32_MAX; // of its new tokens
};

} // namespace

size_t Save::bytes() const {
    size_t sum = attention.size();
    for (const Checkpoint &checkpoint : checkpoints) {
        sum += checkpoint.state.size();
    }
    return sum;
}

void write_save(const PrefixCache &cache, const Save &save, const std::atomic<bool> &stop) {
    Saver(cache, save, stop).run();
}

} // namespace kvseq
