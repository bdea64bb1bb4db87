# kvseq_ggml: a private copy of ggml's GGUF reader and type conversions, with hidden symbols. With it, models' metadata,
# profiles and quantized caches can be read with no libllama. It has no back end, so it computes nothing.
set(ggml ${KVSEQ_LLAMA_SOURCE}/ggml)

kvseq_read_version(GGML_VERSION "${ggml}" GGML)
string(REPLACE "." ";" ggml_version_parts ${GGML_VERSION})
list(POP_FRONT ggml_version_parts GGML_VERSION_MAJOR GGML_VERSION_MINOR GGML_VERSION_PATCH)
configure_file(${ggml}/src/ggml-version.h.in ggml/ggml-version.h @ONLY)

set(ggml_used ggml.c ggml-quants.c gguf.cpp ggml-threading.cpp)
# The files above refer to these, in functions that kvseq never calls.
set(ggml_only_linked ggml-alloc.c ggml-backend.cpp ggml-backend-meta.cpp)
list(TRANSFORM ggml_used PREPEND ${ggml}/src/)
list(TRANSFORM ggml_only_linked PREPEND ${ggml}/src/)
set_property(SOURCE ${ggml_only_linked} PROPERTY COMPILE_OPTIONS -O0)

add_library(kvseq_ggml STATIC ${ggml_used} ${ggml_only_linked})
target_include_directories(kvseq_ggml SYSTEM PUBLIC ${ggml}/include PRIVATE ${ggml}/src ${CMAKE_CURRENT_BINARY_DIR}/ggml)
target_compile_features(kvseq_ggml PRIVATE c_std_11 cxx_std_17)
target_compile_definitions(kvseq_ggml PRIVATE _GNU_SOURCE _DARWIN_C_SOURCE GGML_SCHED_MAX_COPIES=4)
target_compile_options(kvseq_ggml PRIVATE -w -ffp-contract=off)
target_link_libraries(kvseq_ggml PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
set_target_properties(kvseq_ggml PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
