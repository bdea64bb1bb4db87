// The documents' KV as matrices to fit on. Each matrix has a row for every position of every document, in turn.
#pragma once

#include "calibrate/algebra/matrix.h"
#include "calibrate/common/document.h"

namespace kvseq::calibrate {

class Samples {
  public:
    // The documents are all of one length. They, the geometry and the pool must outlive this object.
    Samples(const std::vector<Document> &documents, const codec::Geometry &geometry, Pool &pool);

    size_t document_length() const { return document_length_; }
    size_t n_rows() const { return is_sink_.size(); }
    // Sinks are unlike all other rows, and would dominate a fit.
    bool is_sink(size_t row) const { return is_sink_[row]; }

    // These return a slice's vectors with RoPE undone, from the model's own KV or from the draft model's.
    Matrix read(const codec::Slice &slice) const;
    Matrix read_draft(const codec::Geometry &draft_geometry, const codec::Slice &slice) const;

    // Subtracts the mean of the rows that are not sinks, and returns it. The rows of sinks become zero.
    std::vector<float> centre(Matrix &vectors) const;

  private:
    enum class Source : uint8_t { model, draft_model };
    Matrix read_from(Source source, const codec::Slice &slice, const codec::Rope &rope) const;

    const std::vector<Document> &documents_;
    Pool &pool_;
    size_t document_length_;
    codec::Rope rope_;
    std::vector<bool> is_sink_;
};

} // namespace kvseq::calibrate
