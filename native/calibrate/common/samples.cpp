#include "calibrate/common/samples.h"

#include "codec/lossy/encoder/sinks.h"

#include <algorithm>

namespace kvseq::calibrate {

Samples::Samples(const std::vector<Document> &documents, const codec::Geometry &geometry, Pool &pool)
    : documents_(documents), pool_(pool), document_length_(documents[0].kv.n_tokens),
      rope_(geometry.frequencies, 0, document_length_, pool) {
    for (const Document &document : documents) {
        std::vector<bool> is_sink = codec::lossy::detect_sinks(document.kv, geometry, 0, document_length_, pool);
        std::fill_n(is_sink.begin(), codec::kSinkTokens, true);
        is_sink_.insert(is_sink_.end(), is_sink.begin(), is_sink.end());
        document.state->release();
    }
}

Matrix Samples::read(const codec::Slice &slice) const { return read_from(Source::model, slice, rope_); }

Matrix Samples::read_draft(const codec::Geometry &draft_geometry, const codec::Slice &slice) const {
    return read_from(Source::draft_model, slice, codec::Rope(draft_geometry.frequencies, 0, document_length_, pool_));
}

Matrix Samples::read_from(Source source, const codec::Slice &slice, const codec::Rope &rope) const {
    const bool is_draft = source == Source::draft_model;
    Matrix vectors(n_rows(), slice.width());
    pool_.each(documents_.size(), [&](size_t i) {
        const Document &document = documents_[i];
        const Rows<float> rows = vectors.rows().at(i * document_length_);
        codec::read_values(is_draft ? document.draft.value().kv : document.kv, slice, 0, document_length_, rows);
        (is_draft ? document.draft_state : document.state)->release();
        rope.undo(slice, 0, document_length_, rows);
    });
    return vectors;
}

std::vector<float> Samples::centre(Matrix &vectors) const {
    std::vector<float> mean(vectors.n_columns);
    const float weight = 1 / static_cast<float>(std::count(is_sink_.begin(), is_sink_.end(), false));
    for (size_t row = 0; row < n_rows(); ++row) {
        if (is_sink(row)) {
            std::fill_n(vectors[row], mean.size(), 0.0F);
        }
        for (size_t c = 0; c < mean.size(); ++c) {
            mean[c] += weight * vectors[row][c];
        }
    }
    for (size_t row = 0; row < n_rows(); ++row) {
        if (is_sink(row)) {
            continue;
        }
        for (size_t c = 0; c < mean.size(); ++c) {
            vectors[row][c] -= mean[c];
        }
    }
    return mean;
}

} // namespace kvseq::calibrate
