#include "cache/save_checkpoints.h"

#include "base/media.h"
#include "cache/record_check.h"
#include "codec/checkpoint.h"
#include "model/ggml_types.h"
#include "store/checkpoints.h"

namespace kvseq {
namespace {

// How many of the tokens the conversation's next turn will start with. A chat template may render anew all that
// follows the user's last message, and whatever follows the prompt's last whole message.
size_t settled_length(const Save &save) {
    if (save.last_user_end > 0) {
        return save.last_user_end;
    }
    const std::vector<size_t> ends = save.message_ends.positions_in(prefix_of(save.tokens, save.n_prompt));
    return ends.empty() ? save.n_prompt : ends.back();
}

// `previous` is the last checkpoint before this one on the same path.
Bytes encode_checkpoint(const RecordWriter &writer, View state, const std::optional<store::Row> &previous, Pool &pool) {
    const PrefixCache &cache = writer.cache();
    state::Parsed window;
    if (const std::optional<state::Layout> &layout = cache.format().window) {
        window = state::parse(state, layout->shape.has_values());
    }
    if (!window.kv || cache.chunk_level() == Level::lossless) {
        return codec::encode_checkpoint(state, /*window=*/{}, /*tokens=*/{}, codec::EncodeParams(), /*earlier=*/{},
                                        pool);
    }
    add_converter(*window.kv);

    // Positions that the previous window has too are taken from it, so that none is quantized twice.
    std::optional<store::Record> overlapping;
    if (previous && previous->begin > window.kv->begin) {
        overlapping = cache.read_checkpoint(previous->id, record_check(cache.resources().profiles));
    }
    const View earlier = overlapping ? View(overlapping->payload) : View();
    const Tokens &tokens = writer.save().tokens;
    const codec::EncodeParams params = cache.encode_params();
    const bool follows_medium = first_medium(tokens) < window.kv->end();
    return codec::encode_checkpoint(state, window, tokens, follows_medium ? params.without_profile() : params, earlier,
                                    pool);
}

void defer(const RecordWriter &writer, const Digest &root, const store::Match &path, store::Record record) {
    store::DeferredCheckpoints &deferred = writer.cache().resources().deferred_checkpoints;
    writer.compactor().make_room_for(deferred.bytes() + record.file_size()); // Adding one may write others.
    store::DeferredCheckpoints::Conversation conversation;
    conversation.root = root;
    conversation.tokens = writer.save().tokens;
    conversation.n_settled = settled_length(writer.save());
    conversation.last_user_end = writer.save().last_user_end;
    conversation.checkpoints.push_back(
        {std::make_shared<store::Record>(std::move(record)), writer.key_at(path.length()), path});
    deferred.add(writer.store(), std::move(conversation));
}

// Returns no record if there is one already, or its chunks are not stored, or it was deferred.
RecordWriter::Records checkpoint_record(const RecordWriter &writer, const Digest &root, const Checkpoint &checkpoint,
                                        Pool &pool) {
    const uint32_t position = checkpoint.position;
    const store::Match path = writer.stored_path(root, prefix_of(writer.save().tokens, position));
    const std::optional<store::Row> previous = writer.cache().last_checkpoint(path);
    if (path.length() < position || (previous && previous->begin == position)) {
        return {};
    }

    store::Record record;
    record.payload = encode_checkpoint(writer, checkpoint.state.view(), previous, pool);
    record.header.kind = store::Kind::checkpoint;
    record.header.level = writer.cache().checkpoint_level();
    record.header.profile = codec::profile_of_checkpoint(record.payload);
    record.header.raw_bytes = checkpoint.state.size();
    writer.place(record, parent_after(root, path), position, position);

    RecordWriter::Records records;
    if (store::may_defer(writer.store(), path, record)) {
        defer(writer, root, path, std::move(record));
    } else {
        records.push_back(std::move(record));
    }
    return records;
}

void thin_older_checkpoints(const RecordWriter &writer, uint32_t first_new_position) {
    const PrefixCache &cache = writer.cache();
    const Save &save = writer.save();
    const std::optional<Digest> root = cache.root().find(writer.store());
    if (!root) {
        return;
    }
    store::MessageBoundaries turns;
    // Answers before this save's first new token were dealt with when they were replaced.
    turns.answer = std::max(save.first_message_end(), first_new_position);
    turns.last_user_end = save.last_user_end;
    turns.ends_message = [&](int32_t token) { return save.message_ends.is_end_token(token); };
    store::thin_checkpoints(writer.store(), cache.match(*root, save.tokens, cache.chunk_level()), turns);
}

} // namespace

void save_checkpoints(RecordWriter &writer, uint32_t first_new_position, Pool &pool) {
    if (writer.save().checkpoints.empty()) {
        return;
    }
    for (const Checkpoint &checkpoint : writer.save().checkpoints) {
        writer.append_all([&](const Digest &root) { return checkpoint_record(writer, root, checkpoint, pool); });
    }
    thin_older_checkpoints(writer, first_new_position);
}

} // namespace kvseq
