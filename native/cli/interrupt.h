// Lets a command stop at Ctrl-C and still keep the work that it has done.
#pragma once

namespace kvseq::cli {

// After this call, the first SIGINT or SIGTERM is only recorded, and the same signal again kills the process. Calling
// it again forgets the recorded signal.
void catch_interrupts();

// Returns the recorded signal, or 0 if none came.
int interrupt_signal();

inline bool is_interrupted() { return interrupt_signal() != 0; }

} // namespace kvseq::cli
