#include "cli/interrupt.h"

#include <csignal>

namespace kvseq::cli {
namespace {

volatile std::sig_atomic_t recorded_signal = 0;

void record_signal(int signal) { recorded_signal = signal; }

} // namespace

void catch_interrupts() {
    struct sigaction action{};
    action.sa_handler = record_signal;
    // SA_RESTART is left out, so that the signal also ends a wait for input.
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    recorded_signal = 0;
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
}

int interrupt_signal() { return recorded_signal; }

} // namespace kvseq::cli
