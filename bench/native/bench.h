// The benchmarks that need kvseq's internals. Each returns a JSON array of rows, which `kvseq-bench` prints.
#pragma once

#include "base/clock.h"
#include "base/json.h"
#include "base/threads.h"
#include "codec/common/geometry.h"
#include "options/settings.h"

#include <algorithm>
#include <limits>

namespace kvseq::bench {

// ---- These need no model.

// The speed and efficiency of rANS, on the residuals of a lossy .kvsq file.
Json entropy(const Path &packed);
// The time and the work of each of the decoder's steps, on a .kvsq file whose profile is in the cache's folder.
Json decoder(const Path &packed);
// The speed of the codec's kernels, on one thread.
Json kernels();
// The speed of the store's lookups, and how well it chooses what to evict.
Json lookup();
Json eviction();
// Time and memory for a round trip of a synthetic state, with an 8B model's shape and profile.
Json growth(uint32_t n_tokens, Level level);

// ---- This needs a model.

// How far calibration's gradients are from finite differences.
Json gradient(const Settings &settings);

// ---- These need a calibrated model.

// What each transform and predictor buys. The profile is refitted on one text, with one more of them each time, and
// measured on another.
Json ablation(const Settings &settings, const Path &fit_text, const Path &test_text);
// What each rule of rate control buys.
Json rate_rules(const Settings &settings, const Path &text);
// The figures of docs/paper.md. Unlike the others, this returns one object, whose members are arrays of rows.
Json paper(const Settings &settings, const Path &text);

// ---- TurboQuant, for comparison.

// Quantizes a state in place, and returns the bits that a token would take.
double turboquant(const codec::Geometry &geometry, const state::Kv &kv, int bits, Pool &pool);
// Quantizes the state in one file, and writes it to another.
Json turboquant(const Path &model, const Path &from, const Path &to, int bits);

// Times `body` several times, and returns the shortest, which is the one least disturbed by other work.
template <class Body> double best_seconds(int n_runs, const Body &body) {
    double best = std::numeric_limits<double>::infinity();
    for (int i = 0; i < n_runs; ++i) {
        const Stopwatch watch;
        body();
        best = std::min(best, watch.seconds());
    }
    return best;
}

} // namespace kvseq::bench
