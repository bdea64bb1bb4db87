// Whether the machine runs on a battery.
#pragma once

#include "base/files.h"

namespace kvseq {

// Returns false if the system does not tell. Only Linux reads `power_supplies`.
bool is_on_battery(const Path &power_supplies = "/sys/class/power_supply");

} // namespace kvseq
