// The actions of `kvseq cache`, as reports.
#pragma once

#include "base/json.h"
#include "options/settings.h"

namespace kvseq {

Json manage(const Settings &settings, const std::string &action, const std::optional<std::string> &id,
            std::optional<std::string> prompt);

} // namespace kvseq
