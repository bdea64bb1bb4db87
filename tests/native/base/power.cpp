#include "base/power.h"
#include "fixtures/native/check.h"
#include "fixtures/native/temporary_folder.h"

namespace kvseq::test {

#ifndef __APPLE__
TEST(only_the_discharging_battery_of_the_machine_itself_counts) {
    const TemporaryFolder supplies;
    const auto describe = [&](const char *supply, const std::map<std::string, std::string> &attributes) {
        std::filesystem::create_directories(supplies.path / supply);
        for (const auto &[name, value] : attributes) {
            real_files().write(supplies.path / supply / name, {View(value + "\n")});
        }
    };
    CHECK(!is_on_battery(supplies.path / "missing"));
    describe("AC", {{"type", "Mains"}});
    describe("mouse", {{"type", "Battery"}, {"status", "Discharging"}, {"scope", "Device"}});
    describe("BAT0", {{"type", "Battery"}, {"status", "Not charging"}});
    CHECK(!is_on_battery(supplies.path));
    describe("BAT0", {{"status", "Discharging"}});
    CHECK(is_on_battery(supplies.path));
}
#endif

} // namespace kvseq::test
