#pragma once

#include "base/files.h"

namespace kvseq::cli {

// The GGUF that llama.cpp downloaded for `-hf USER/REPO[:QUANT]`. Never uses the network.
Path find_downloaded(const std::string &name);

} // namespace kvseq::cli
