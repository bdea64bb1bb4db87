# Included in llama.cpp's project by a quick build, of the server or of llama-cpp-python. ggml does the arithmetic, and
# stays fully optimized. Loading a model, tokenizing and sampling are in libllama, and would slow every test at -O0.
function(kvseq_build_quickly)
  target_compile_options(llama PRIVATE -O1)
  foreach(target llama mtmd llama-common server-context llama-server-impl)
    if(TARGET ${target})
      kvseq_build_in_batches(${target})
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL kvseq_build_quickly)

# Most of the time goes to the same templates, which a batch instantiates once. For another version of llama.cpp than
# the pinned one, KVSEQ_UNBATCHED may name more files to leave out.
function(kvseq_build_in_batches target)
  set(loners "/(chat|json|mtmd-helper[^/]*)\\.cpp$") # these do not compile after their neighbours
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    set(is_loner OFF)
    get_filename_component(name ${source} NAME)
    if(source MATCHES "${loners}" OR name IN_LIST KVSEQ_UNBATCHED)
      set(is_loner ON)
    endif()
    set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY SKIP_UNITY_BUILD_INCLUSION ${is_loner})
  endforeach()
endfunction()

# The Python package never loads this library, which is half of what it would compile.
if(SKBUILD)
  set(LLAMA_BUILD_COMMON OFF)
endif()
