// The benchmarks that need kvseq's insides. Each returns rows for bench/run.py to print.
#pragma once

#include "base/json.h"
#include "base/threads.h"
#include "codec/common/geometry.h"
#include "options/settings.h"

namespace kvseq::bench {

// rANS on the residuals of a lossy .kvsq file.
Json entropy(const Path &packed);
// The codec's kernels, on one thread.
Json kernels();
Json lookup();
Json eviction();
// Refits the model's profile without each step in turn, on one text, and measures on another.
Json ablation(const Settings &settings, const Path &fit_text, const Path &test_text);

// The shortest of several runs, which is the least disturbed by other work.
template <class Body> double best_seconds(int runs, const Body &body) {
    double best = 1e30;
    for (int i = 0; i < runs; ++i) {
        const Stopwatch watch;
        body();
        best = std::min(best, watch.seconds());
    }
    return best;
}

// A round trip of a synthetic state with an 8B model's shape and profile.
Json growth(uint32_t n_tokens, Level level);
Json paper(const Settings &settings, const Path &text);
// Rounds a state in place, and returns the bits that a token would take.
double turboquant(const codec::Geometry &geometry, const state::Kv &kv, int bits, Pool &pool);
// The same, from one state's file to another.
Json turboquant(const Path &model, const Path &from, const Path &to, int bits);

} // namespace kvseq::bench
