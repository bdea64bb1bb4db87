# Builds llama-server from a copy of the pinned llama.cpp. `make server` runs this with `cmake -P`.
#
#   BUILD   the folder to build in
#   SITE    the site-packages that hold llama-cpp-python, whose compiled ggml is reused, and kvseq
#   PLAIN   if set, leave the patches out: the benchmarks' baseline
#   QUICK   if set, optimize less, and leave out HTTPS and the web UI; ggml does the arithmetic either way
cmake_minimum_required(VERSION 3.26)
include(${CMAKE_CURRENT_LIST_DIR}/llama.cmake)

# Patch a fresh copy and take only what differs, so that a changed patch recompiles no more than it must.
file(REMOVE_RECURSE ${BUILD}/staging)
file(COPY ${KVSEQ_LLAMA_SOURCE}/ DESTINATION ${BUILD}/staging REGEX "/(\\.git|benches|docs|examples|media|tests|ggml-vocab-.*)$" EXCLUDE)
set(flags -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DLLAMA_USE_SYSTEM_GGML=ON -DCMAKE_PREFIX_PATH=${SITE}
  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DKVSEQ_QUICK=${QUICK}
  -DCMAKE_UNITY_BUILD_RELOCATABLE=ON -DKVSEQ_LLAMA_SOURCE=${KVSEQ_LLAMA_SOURCE}
  -DCMAKE_PROJECT_llama.cpp_INCLUDE=${CMAKE_CURRENT_LIST_DIR}/additions.cmake)
if(NOT PLAIN)
  execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/../patches/apply.sh ${BUILD}/staging COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND flags -DLLAMA_KVSEQ=ON -DKVSEQ_INCLUDE_DIR=${CMAKE_CURRENT_LIST_DIR}/../native/include
    -DCMAKE_LIBRARY_PATH=${SITE}/pykvseq)
endif()
execute_process(COMMAND ${CMAKE_COMMAND} -E copy_directory_if_different ${BUILD}/staging ${BUILD}/source
  COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${BUILD}/staging)

if(QUICK)
  list(APPEND flags "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG" -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF)
else()
  list(APPEND flags "-DCMAKE_CXX_FLAGS_RELEASE=-O3 -DNDEBUG" -DLLAMA_OPENSSL=ON -DLLAMA_USE_PREBUILT_UI=ON)
endif()
execute_process(COMMAND ${CMAKE_COMMAND} -S ${BUILD}/source -B ${BUILD} -G Ninja --log-level=WARNING ${flags}
  COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${CMAKE_COMMAND} --build ${BUILD} --target llama-server COMMAND_ERROR_IS_FATAL ANY)
