#include "options/cache_types.h"

#include "base/error.h"

namespace kvseq {
namespace {

struct CacheType {
    const char *name;
    ggml_type type;
};

// The types that kvseq takes. The lossy codec sees only floats, which ggml converts. The lossless codec sees each
// type's blocks: choose_block_layout() in codec/lossless/exact_rows.cpp must know one that is not 32 values after an
// f16 scale.
constexpr CacheType kCacheTypes[] = {
    {"f32", GGML_TYPE_F32},       {"f16", GGML_TYPE_F16},   {"bf16", GGML_TYPE_BF16},
    {"q8_0", GGML_TYPE_Q8_0},     {"q4_0", GGML_TYPE_Q4_0}, {"q4_1", GGML_TYPE_Q4_1},
    {"iq4_nl", GGML_TYPE_IQ4_NL}, {"q5_0", GGML_TYPE_Q5_0}, {"q5_1", GGML_TYPE_Q5_1},
};

const CacheType *find_cache_type(int32_t type) {
    for (const CacheType &known : kCacheTypes) {
        if (known.type == type) {
            return &known;
        }
    }
    return nullptr;
}

} // namespace

ggml_type parse_cache_type(const std::string &name) {
    std::string names;
    for (const CacheType &known : kCacheTypes) {
        if (name == known.name) {
            return known.type;
        }
        if (!names.empty()) {
            names += ", ";
        }
        names += known.name;
    }
    fail(KVSEQ_ERR_ARGUMENT, "unknown cache type '", name, "': use ", names);
}

bool is_cache_type(int32_t type) { return find_cache_type(type) != nullptr; }

const char *cache_type_name(int32_t type) {
    const CacheType *known = find_cache_type(type);
    return known ? known->name : "other";
}

} // namespace kvseq
