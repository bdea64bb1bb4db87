#include "calibrate/steps.h"

#include "base/log.h"
#include "options/cache_types.h"

#include <cmath>

namespace kvseq::calibrate {
namespace {

// Some models bear quantized caches badly, so a level also stays within this of the noise floor.
constexpr double kMostHighKl = 0.005, kMostCompactKl = 0.015;
// Of the KL allowed above the floor, a level aims for this much. The rest is for the measurement's own noise,
// which weighs more at `high`, and for prefixes that are cut where no likely end was refined.
constexpr std::array kMargins{0.6, 0.8};
constexpr double kFirstGuess = 1.3, kFinestStep = 0.05, kCoarsestStep = 20;
constexpr size_t kLadder = 3, kMostRetries = 3;

using Measure = double Score::*;

struct Point {
    double step;
    Score score;
};

// KL - floor = gain * step ^ power. One measurement is noisy, so all of them are fitted at once.
struct Curve {
    double gain = 0, power = 0;

    Curve(const std::vector<Point> &points, const Score &floor, Measure measure) {
        constexpr double kUsualPower = 2.2, kUsualWeight = 0.3;
        double weights = 0, x = 0, y = 0, xx = 0, xy = 0;
        for (const Point &point : points) {
            // Near the floor, the difference is mostly noise.
            const double excess = std::max(point.score.*measure - floor.*measure, 0.02 * floor.*measure + 1e-7);
            const double weight = std::pow(excess / (excess + floor.*measure), 2), u = std::log(point.step),
                         v = std::log(excess);
            weights += weight;
            x += weight * u;
            y += weight * v;
            xx += weight * u * u;
            xy += weight * u * v;
        }
        power = std::clamp((xy - x * y / weights + kUsualWeight * kUsualPower) / (xx - x * x / weights + kUsualWeight),
                           1.0, 3.0);
        gain = std::exp((y - power * x) / weights);
    }

    double step_for(double excess) const {
        return std::min(std::pow(std::max(excess, 0.0) / gain, 1 / power), kCoarsestStep);
    }
};

class Search {
  public:
    Search(std::shared_ptr<const codec::Profile> profile, const LlamaContext &runner, const ModelFacts &facts,
           const std::vector<Document> &documents, Pool &pool, Progress &progress)
        : profile_(std::move(profile)), documents_(documents), progress_(progress) {
        trials_.reserve(documents.size());
        for (const Document &document : documents) {
            trials_.emplace_back(runner, document.state->view(), facts, document.tokens, pool);
            document.state->release();
            progress.advance(kTailCost * kTailTokens);
        }
    }

    Score mean(const std::function<Score(const Trial &, const Document &)> &score) const {
        Score total;
        for (size_t i = 0; i < trials_.size(); ++i) {
            const Score one = score(trials_[i], documents_[i]);
            total.add(one, 1 / static_cast<double>(trials_.size()));
            documents_[i].state->release();
            progress_.advance(steps_cost(1, trials_[i].tokens().size()) / (kLadder + 6));
        }
        if (!std::isfinite(total.kl)) {
            fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its logits are not finite");
        }
        return total;
    }

    Score measure(double step, Level level = Level::high) {
        const auto score = [&](const Trial &trial, const Document &document) {
            return trial.score_coded(
                {level, profile_, static_cast<float>(step), {}, nullptr, document.draft ? &*document.draft : nullptr});
        };
        points.push_back({step, mean(score)});
        return points.back().score;
    }

    // The step at which both measures should come to `margin` of what is allowed.
    double aim(const Score &floor, const Score &allowed, double margin) const {
        const auto step_by = [&](Measure measure) {
            return Curve(points, floor, measure).step_for(margin * (allowed.*measure - floor.*measure));
        };
        return std::min(step_by(&Score::kl), step_by(&Score::kl_quote));
    }

    std::vector<Point> points;

  private:
    std::shared_ptr<const codec::Profile> profile_;
    const std::vector<Document> &documents_;
    Progress &progress_;
    std::vector<Trial> trials_;
};

Score capped(Score baseline, const Score &floor, double most) {
    baseline.kl = std::min(baseline.kl, floor.kl + most);
    baseline.kl_quote = std::min(baseline.kl_quote, floor.kl_quote + most);
    return baseline;
}

} // namespace

double steps_cost(size_t n_documents, size_t n_prefix) {
    const double trial = kTailCost * kTailTokens, coding = 0.12 * static_cast<double>(n_prefix);
    return static_cast<double>(n_documents) * (4 * trial + (kLadder + 2) * (trial + coding));
}

Json describe(const std::string &name, const Score &score) {
    return {{"level", name},
            {"bits_per_value", score.bits},
            {"bits_per_token", std::round(10 * score.token_bits) / 10},
            {"kl", score.kl},
            {"kl_quote", score.kl_quote},
            {"top1", score.top1},
            {"restore_seconds", score.restore_seconds > 0 ? Json(score.restore_seconds) : Json()}};
}

Json set_steps(const std::shared_ptr<codec::Profile> &profile, double thoroughness, const LlamaContext &runner,
               const ModelFacts &facts, const std::vector<Document> &documents, Pool &pool, Progress &progress) {
    Search search(profile, runner, facts, documents, pool, progress);
    Json results = Json::array();
    std::vector<Score> baselines;
    for (const ggml_type type : kBaselines) {
        baselines.push_back(
            search.mean([&](const Trial &trial, const Document &) { return trial.score_requantized(type); }));
        results.push_back(describe(cache_type_name(type), baselines.back()));
    }
    const Score &floor = baselines[0];
    // q4_0's step is twice q5_0's. Where it costs over four times the KL, one text has had bad luck.
    const double most_compact = 4 * std::max(baselines[1].kl - floor.kl, floor.kl / 2);
    std::array<Score, 2> allowed{capped(baselines[1], floor, kMostHighKl), capped(baselines[2], floor, kMostCompactKl)};
    allowed[1].kl = std::min(allowed[1].kl, floor.kl + most_compact);

    search.measure(kFirstGuess);
    const auto aim = [&](Level level) {
        // Less text shows less of what the heads can do, so more is left in reserve.
        const double margin = kMargins[level == Level::compact] * std::pow(std::min(thoroughness, 1.0), 0.25);
        return search.aim(floor, allowed[level == Level::compact], margin);
    };
    for (const Level level : {Level::high, Level::compact}) {
        search.measure(std::max(aim(level), kFinestStep), level);
    }

    codec::Fidelity &fidelity = profile->fidelity;
    for (const Level level : {Level::high, Level::compact}) {
        const Score &limit = allowed[level == Level::compact];
        float &chosen = level == Level::high ? fidelity.high_step : fidelity.compact_step;
        chosen = 0;
        double step = aim(level);
        for (size_t tries = 0; chosen == 0 && tries <= kMostRetries && step >= kFinestStep; ++tries) {
            const Score score = search.measure(step, level);
            if (score.kl <= limit.kl && score.kl_quote <= limit.kl_quote) {
                chosen = static_cast<float>(step);
                results.push_back(describe(name_of(level), score));
            }
            step = std::min(aim(level), step * (tries ? 0.8 : 0.96));
        }
        if (chosen == 0) {
            warn("no step keeps the promise of ", name_of(level), " with these settings, so it will store losslessly");
        }
    }
    const Curve curve(search.points, floor, &Score::kl);
    fidelity.floor = static_cast<float>(std::max(floor.kl, 0.0));
    fidelity.gain = static_cast<float>(curve.gain);
    fidelity.power = static_cast<float>(curve.power);
    return results;
}

} // namespace kvseq::calibrate
