// Finds a libllama on disk, for a process that has not loaded one.
#pragma once

#include "base/files.h"

namespace kvseq {

// Looks in LLAMA_CPP_LIB_PATH if that is set, and otherwise beside kvseq and in llama-cpp-python's folder.
// Throws KVSEQ_ERR_LLAMA if there is none.
Path locate_libllama();

// Throws KVSEQ_ERR_LLAMA, with the cause and with how to get the pinned libllama.
[[noreturn]] void fail_without_libllama(const std::string &cause);

// The folder of the executable or the library that this code is in.
Path own_folder();

} // namespace kvseq
