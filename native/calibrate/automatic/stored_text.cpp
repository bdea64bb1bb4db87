#include "calibrate/automatic/stored_text.h"

#include "cache/decode.h"
#include "cache/record_check.h"
#include "codec/common/rope.h"
#include "model/ggml_types.h"
#include "store/inventory.h"

namespace kvseq::calibrate {
namespace {

void require_stored(bool is_stored) {
    if (!is_stored) {
        fail(KVSEQ_ERR_BUSY, "a prompt to calibrate on is no longer stored");
    }
}

class StateInMemory final : public StateBytes {
  public:
    explicit StateInMemory(Buffer<uint8_t> bytes) : bytes_(std::move(bytes)) {}
    View view() const override { return bytes_.view(); }

  private:
    Buffer<uint8_t> bytes_;
};

} // namespace

StoredText::StoredText(CacheResources &resources, const Passage &passage, Pool &pool)
    : resources_(resources), pool_(pool) {
    store::Match path = resources.store.path_through(passage.chunk);
    path.cut(passage.last);
    require_stored(path.length() == passage.last);
    const std::optional<store::Record> record = resources.store.read(path.path.back().id, check_payload_header);
    require_stored(record && record->header.coding == store::Coding::raw);
    description_ = RawChunk::read(*record).description;
    layout_.shape = description_.shape;

    const Excerpt excerpt = read(passage.chunk, {passage.first, passage.last});
    if (description_.profile_keys.empty() || !description_.geometry.fits(excerpt.state.kv)) {
        fail(KVSEQ_ERR_MODEL, "the codec cannot read its cache");
    }
    codec::detect_pairing(description_.geometry, excerpt.state.kv, passage.first, passage.last, pool);
}

StoredText::Excerpt StoredText::read(const Digest &chunk, Range range) const {
    store::Match path = resources_.store.path_through(chunk);
    path.cut(range.last);
    Excerpt excerpt;
    excerpt.tokens = store::tokens_of(resources_.store, path.path);
    require_stored(excerpt.tokens.size() == range.last);
    const ChunkDecoder decoder(resources_, excerpt.tokens, pool_, resources_.is_closed);
    excerpt.state = decoder.read(path, range, layout_, /*sequence=*/0);
    require_stored(excerpt.state.kv.end() == range.last);
    return excerpt;
}

std::vector<Document> StoredText::read_documents(const std::vector<DocumentPlan> &plans, uint32_t n_prefix) const {
    std::vector<Document> documents;
    for (const DocumentPlan &plan : plans) {
        documents.push_back(read_document(plan, n_prefix));
    }
    return documents;
}

Document StoredText::read_document(const DocumentPlan &plan, uint32_t n_prefix) const {
    state::Built built = state::build(layout_.for_range(/*id=*/0, /*tokens=*/{}, 0, n_prefix));
    add_converter(built.kv);
    std::vector<Passage> passages{{plan.front().chunk, 0, codec::kSinkTokens}};
    passages.insert(passages.end(), plan.begin(), plan.end());

    Document document;
    for (const Passage &passage : passages) {
        const Excerpt excerpt = read(passage.chunk, {passage.first, passage.last});
        const size_t position = std::min<size_t>(document.tokens.size(), n_prefix);
        const size_t count = std::min<size_t>(passage.size(), n_prefix - position);
        if (count > 0) {
            codec::move_positions(description_.geometry, excerpt.state.kv, passage.first, built.kv, position, count,
                                  pool_);
        }
        document.tokens.insert(document.tokens.end(), excerpt.tokens.begin() + passage.first, excerpt.tokens.end());
    }
    document.kv = built.kv;
    document.state = std::make_unique<StateInMemory>(std::move(built.bytes));
    return document;
}

} // namespace kvseq::calibrate
