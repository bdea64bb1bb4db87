file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kvseq-tests ${sources})
target_link_libraries(kvseq-tests PRIVATE kvseq_core)
target_compile_options(kvseq-tests PRIVATE -O1)

# Those that need no SQLite, for a cross build.
list(FILTER sources EXCLUDE REGEX "/(store|faults)\\.cpp$")
add_executable(kvseq-codec-tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kvseq-codec-tests PRIVATE kvseq_codec)
target_compile_options(kvseq-codec-tests PRIVATE -O1)
set_target_properties(kvseq-codec-tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or clang-tidy reads each file twice

# llama.cpp's own writer of tiny random models, against the libraries in llama-cpp-python's wheel.
if(KVSEQ_WHEEL_LIB_DIR)
  set(llama ${KVSEQ_LLAMA_SOURCE})
  add_executable(test-llama-archs EXCLUDE_FROM_ALL ${llama}/tests/test-llama-archs.cpp)
  target_compile_features(test-llama-archs PRIVATE cxx_std_17)
  target_compile_options(test-llama-archs PRIVATE -w)
  target_include_directories(test-llama-archs PRIVATE ${llama}/common ${llama}/include ${llama}/ggml/include ${llama}/vendor)
  target_link_directories(test-llama-archs PRIVATE ${KVSEQ_WHEEL_LIB_DIR})
  target_link_libraries(test-llama-archs PRIVATE llama-common llama ggml ggml-base)
endif()
