#include "base/power.h"

#ifdef __APPLE__
#include <IOKit/ps/IOPowerSources.h>
#endif

#include <fstream>

namespace kvseq {

#ifdef __APPLE__

bool is_on_battery(const Path & /*power_supplies*/) {
    return IOPSGetTimeRemainingEstimate() != kIOPSTimeRemainingUnlimited;
}

#else

bool is_on_battery(const Path &power_supplies) {
    std::error_code ignored;
    for (const auto &supply : std::filesystem::directory_iterator(power_supplies, ignored)) {
        const auto attribute = [&](const char *name) {
            std::string word;
            std::ifstream(supply.path() / name) >> word;
            return word;
        };
        const bool powers_a_peripheral = attribute("scope") == "Device"; // such as a mouse
        if (attribute("type") == "Battery" && attribute("status") == "Discharging" && !powers_a_peripheral) {
            return true;
        }
    }
    return false;
}

#endif

} // namespace kvseq
