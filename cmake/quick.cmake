# Included in llama.cpp's project by a quick build, of the server or of llama-cpp-python. ggml does the arithmetic, and
# stays fully optimized. Loading a model, tokenizing and sampling are in libllama, and would slow every test at -O0.
function(kvseq_build_quickly)
  target_compile_options(llama PRIVATE -O1)
  foreach(target llama-common server-context llama-server-impl)
    if(TARGET ${target})
      target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <condition_variable> <filesystem> <fstream>
        <functional> <map> <memory> <regex> <set> <sstream> <thread> <unordered_map> <unordered_set> <variant>)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL kvseq_build_quickly)

# The Python package never loads this library, which is half of what it would compile.
if(SKBUILD)
  set(LLAMA_BUILD_COMMON OFF)
endif()
