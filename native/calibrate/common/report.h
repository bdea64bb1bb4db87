// What the reports of `kvseq calibrate` and `kvseq measure` have in common.
#pragma once

#include "base/json.h"
#include "calibrate/common/trial.h"

#include <cmath>

namespace kvseq::calibrate {

// Returns an item of a report's "results". `name` is that of a level, or of whatever else was scored.
inline Json report_row(const std::string &name, const Score &score) {
    const Json restore_seconds = score.restore_seconds > 0 ? Json(score.restore_seconds) : Json();
    return {{"level", name},
            {"bits_per_value", score.bits},
            {"bits_per_token", std::round(10 * score.bits_per_token) / 10},
            {"kl", score.kl},
            {"kl_quote", score.kl_quote},
            {"top1", score.top1},
            {"restore_seconds", restore_seconds}};
}

} // namespace kvseq::calibrate
