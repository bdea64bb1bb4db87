// llama.cpp passes structures by value, so a library with other structures than kvseq was built for could crash the
// host.
#pragma once

#include "llama/binding.h"

namespace kvseq {

// Throws KVSEQ_ERR_LLAMA, naming `origin`, unless the library is the pinned version and has the same structures.
void require_same_abi(const LlamaApi &functions, const std::string &origin);

} // namespace kvseq
