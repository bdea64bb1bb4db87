# Included in llama.cpp's project by server.cmake.
# The tests write tiny random models with this program of llama.cpp's. Its other tests are not wanted.
add_executable(test-llama-archs EXCLUDE_FROM_ALL ${KVSEQ_LLAMA_SOURCE}/tests/test-llama-archs.cpp)
target_compile_options(test-llama-archs PRIVATE -O0)
target_link_libraries(test-llama-archs PRIVATE llama-common llama)
set_target_properties(test-llama-archs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
if(KVSEQ_QUICK)
  include(${CMAKE_CURRENT_LIST_DIR}/quick.cmake)
endif()
