// Gives a host's images and audio the tokens by which the trie knows them: the work behind kvseq_add_medium().
#pragma once

#include "session/host_context.h"

namespace kvseq {

// Names all that a projector's output depends on besides the medium. `file` is the digest of its GGUF.
Digest name_projector(const Digest &file, const std::string &settings);

// Throws KVSEQ_ERR_ARGUMENT if the description contradicts itself, and KVSEQ_ERR_MODEL if the medium is too short.
Medium name_medium(const Digest &projector, const kvseq_medium &description);

// Throws KVSEQ_ERR_MODEL if kvseq could not rebuild that context's state with the medium in it.
void require_restorable(const Medium &medium, const HostContext &context);

} // namespace kvseq
