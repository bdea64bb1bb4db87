# kvseq_chat: llama.cpp's Jinja engine and the code with which llama-server renders a chat request, which its C API does
# not offer. They run too seldom to be worth optimizing.
set(common ${KVSEQ_LLAMA_SOURCE}/common)
include(${common}/parsers/sources.cmake)
add_library(kvseq_chat STATIC)

# Each batch is compiled as one file, in this order. The batches do not compile together.
function(kvseq_add_chat_batch name)
  list(FILTER ARGN INCLUDE REGEX "\\.cpp$")
  list(TRANSFORM ARGN PREPEND ${common}/ REGEX "^[^/]")
  target_sources(kvseq_chat PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${name})
endfunction()
kvseq_add_chat_batch(json json.cpp)
kvseq_add_chat_batch(jinja jinja/value.cpp
  jinja/caps.cpp jinja/lexer.cpp jinja/parser.cpp jinja/runtime.cpp jinja/string.cpp unicode.cpp)
kvseq_add_chat_batch(chat chat.cpp chat-auto-parser-generator.cpp chat-auto-parser-helpers.cpp chat-diff-analyzer.cpp
  chat-peg-parser.cpp chat-tts-norm.cpp json-schema-to-grammar.cpp peg-parser.cpp trie.cpp
  ${LLAMA_CHAT_PARSERS_SOURCES})
kvseq_add_chat_batch(common common.cpp log.cpp json-schema.cpp)
set_target_properties(kvseq_chat PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP EXPORT_COMPILE_COMMANDS OFF)

target_compile_features(kvseq_chat PRIVATE cxx_std_17)
target_compile_options(kvseq_chat PRIVATE -w -O0 -ffunction-sections -fdata-sections)
target_compile_definitions(kvseq_chat PRIVATE ggml_abort=ggml_abort_in_template)
target_include_directories(kvseq_chat SYSTEM PUBLIC ${common}
  PRIVATE ${KVSEQ_LLAMA_SOURCE}/vendor ${KVSEQ_LLAMA_SOURCE}/include ${KVSEQ_LLAMA_SOURCE}/ggml/include)
# These files also hold code that calls much of libllama, which the command does not link. The linker drops it, and
# cli/libllama_calls.cpp defines the few functions that the rest calls.
target_link_options(kvseq_chat INTERFACE $<IF:$<PLATFORM_ID:Darwin>,LINKER:-dead_strip,LINKER:--gc-sections>)
