#include "calibrate/common/steps.h"

#include "calibrate/common/kl_curve.h"
#include "calibrate/common/report.h"
#include "options/cache_types.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace kvseq::calibrate {
namespace {

// Some models bear quantized caches badly, so each level must also stay within this much KL of the floor.
constexpr double kMaxHighExcess = 0.005;
constexpr double kMaxCompactExcess = 0.015;

// A level aims for this share of the KL that it is allowed above the floor. The remainder is a reserve for other text,
// and for prefixes that were stored a turn at a time.
constexpr double kAim = 2.0 / 3;

// A profile's scale is such that gradients expect a step of 1 to meet the aim of `high`. q4_0's step is twice q5_0's,
// and so is `compact`'s. Measured KL is far noisier than that expectation, so it can only make the steps finer.
constexpr double kExpectedHighStep = 1;
constexpr double kCompactToHigh = 2;
constexpr double kMinStep = 0.05;

// The gradients take every error to be independent of the others, and can promise too much. So the KL that is measured
// must show a margin too: a level may use this share of what it is allowed above the floor.
constexpr double kMaxShare = 0.8;

// A step that loses too much is reduced. The first miss is often noise, and gets a small factor. Later ones get an
// estimate from the measurements, between the other two factors.
constexpr double kFirstBackOff = 0.94;
constexpr double kLaterBackOff = 0.85;
constexpr double kMaxBackOff = 0.4;
constexpr size_t kMaxAttempts = 5;

// The tail of each document is evaluated after the original state and each baseline, and then usually once for each
// level.
constexpr size_t kUncodedEvaluations = 1 + kBaselines.size();
constexpr size_t kCodedEvaluations = 2;

// What a level's step has to achieve.
struct LevelTarget {
    Level level = Level::high;
    double max_kl = 0;
    double max_kl_quote = 0;

    bool is_met_by(const Score &score) const { return score.kl <= max_kl && score.kl_quote <= max_kl_quote; }
};

LevelTarget target_from_baseline(Level level, const Score &baseline, const Score &floor, double max_excess) {
    LevelTarget target;
    target.level = level;
    target.max_kl = std::min(baseline.kl, floor.kl + max_excess);
    target.max_kl_quote = std::min(baseline.kl_quote, floor.kl_quote + max_excess);
    return target;
}

// Returns the targets of `high` and `compact`, in that order.
std::array<LevelTarget, 2> level_targets(const std::map<ggml_type, Score> &baselines) {
    const Score &floor = baselines.at(GGML_TYPE_Q8_0);
    const Score &q5 = baselines.at(GGML_TYPE_Q5_0);
    const Score &q4 = baselines.at(GGML_TYPE_Q4_0);
    const LevelTarget high = target_from_baseline(Level::high, q5, floor, kMaxHighExcess);
    LevelTarget compact = target_from_baseline(Level::compact, q4, floor, kMaxCompactExcess);

    // q4_0's step is twice q5_0's, so it should cost four times the KL. If it costs more, one text has had bad luck.
    const double q5_excess = std::max(q5.kl - floor.kl, floor.kl / 2);
    compact.max_kl = std::min(compact.max_kl, floor.kl + 4 * q5_excess);

    std::array targets{high, compact};
    for (LevelTarget &target : targets) {
        target.max_kl = floor.kl + kMaxShare * (target.max_kl - floor.kl);
    }
    return targets;
}

// Tries steps, and estimates from all its measurements so far which step to try next.
class StepSearch {
  public:
    StepSearch(std::shared_ptr<const codec::Profile> profile, const HeldOutTrials &trials, const Score &floor)
        : profile_(std::move(profile)), trials_(trials), floor_(floor) {}

    Score measure(double step, Level level) {
        codec::EncodeParams params;
        params.level = level;
        params.profile = profile_;
        params.step = static_cast<float>(step);
        params.rate_rules.finer_short_prefix = false; // The step must also serve prefixes longer than these.
        const Score score = trials_.score_coded(params);
        tail_samples_.push_back({step, score.kl});
        quote_samples_.push_back({step, score.kl_quote});
        return score;
    }

    KlCurve tail_curve() const { return KlCurve::fit(tail_samples_, floor_.kl); }

    // Returns the largest step at which neither KL should go beyond what the target aims for.
    double estimate_step(const LevelTarget &target) const {
        const KlCurve quote_curve = KlCurve::fit(quote_samples_, floor_.kl_quote);
        const double for_tail = tail_curve().step_for_excess(kAim * (target.max_kl - floor_.kl));
        const double for_quote = quote_curve.step_for_excess(kAim * (target.max_kl_quote - floor_.kl_quote));
        return std::min(for_tail, for_quote);
    }

    // Returns `step`, or a finer one, that was measured to meet the target, and puts its row before the others in
    // `rows`. Returns 0 if none was found.
    float find_step(const LevelTarget &target, double step, Json &rows) {
        for (size_t attempt = 0; attempt < kMaxAttempts && step >= kMinStep; ++attempt) {
            const Score score = measure(step, target.level);
            if (target.is_met_by(score)) {
                rows.insert(rows.begin(), report_row(name_of(target.level), score));
                return static_cast<float>(step);
            }
            step = attempt == 0 ? step * kFirstBackOff
                                : std::clamp(estimate_step(target), step * kMaxBackOff, step * kLaterBackOff);
        }
        return 0;
    }

  private:
    const std::shared_ptr<const codec::Profile> profile_;
    const HeldOutTrials &trials_;
    const Score floor_;
    std::vector<KlSample> tail_samples_;
    std::vector<KlSample> quote_samples_;
};

} // namespace

double expected_high_kl(double q5_kl) { return kAim * std::min(q5_kl, kMaxHighExcess); }

double steps_cost(size_t n_documents, size_t n_prefix) {
    const double evaluation = kTailCost * kTailTokens;
    const double round_trip = kRoundTripCost * static_cast<double>(n_prefix);
    const double per_document = kUncodedEvaluations * evaluation + kCodedEvaluations * (evaluation + round_trip);
    return static_cast<double>(n_documents) * per_document;
}

double step_share_for(size_t n_fitted_tokens) {
    constexpr double kCautionExponent = 0.125;
    return std::pow(std::min(static_cast<double>(n_fitted_tokens) / kDefaultFittedTokens, 1.0), kCautionExponent);
}

Json set_steps(const std::shared_ptr<codec::Profile> &profile, double max_step_share, const HeldOutTrials &trials) {
    Json rows = Json::array();
    std::map<ggml_type, Score> baselines;
    for (const ggml_type type : kBaselines) {
        const bool is_near_zero = type == GGML_TYPE_Q8_0 && !trials.has_noise_floor();
        baselines[type] = is_near_zero ? Score() : trials.score_requantized(type);
        rows.push_back(report_row(cache_type_name(type), baselines[type]));
    }
    const auto [high, compact] = level_targets(baselines);

    const double expected_step = kExpectedHighStep * max_step_share;

    StepSearch search(profile, trials, /*floor=*/baselines.at(GGML_TYPE_Q8_0));
    codec::Fidelity &fidelity = profile->fidelity;
    Json level_rows = Json::array();
    fidelity.compact_step = search.find_step(compact, kCompactToHigh * expected_step, level_rows);
    const double high_step = fidelity.compact_step > 0 ? fidelity.compact_step / kCompactToHigh : expected_step;
    fidelity.high_step = search.find_step(high, high_step, level_rows);
    rows.insert(rows.end(), level_rows.begin(), level_rows.end());

    const KlCurve curve = search.tail_curve();
    fidelity.floor = static_cast<float>(std::max(curve.floor, 0.0));
    fidelity.gain = static_cast<float>(curve.gain);
    fidelity.power = static_cast<float>(curve.power);
    return rows;
}

} // namespace kvseq::calibrate
