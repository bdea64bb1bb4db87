// Finds models in llama.cpp's download cache, which has the layout of Hugging Face's hub cache.
#pragma once

#include "base/files.h"

#include <string>

namespace kvseq::cli {

// Returns the GGUF file that llama.cpp downloaded for `-hf USER/REPO[:QUANT]`, and never uses the network. Throws
// KVSEQ_ERR_ARGUMENT if the name has another form, and KVSEQ_ERR_MODEL if there is no such file.
Path find_downloaded_model(const std::string &name);

} // namespace kvseq::cli
