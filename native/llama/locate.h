// Finds a libllama on disk, for a process that has not loaded one.
#pragma once

#include "base/files.h"

namespace kvseq {

// Looks in LLAMA_CPP_LIB_PATH if that is set, and otherwise beside kvseq and in llama-cpp-python's folder.
// Throws KVSEQ_ERR_LLAMA if there is none.
Path locate_libllama();

} // namespace kvseq
