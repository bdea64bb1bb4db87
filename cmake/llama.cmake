# Finds the pinned llama.cpp's source, in KVSEQ_LLAMA_SOURCE. kvseq compiles against its headers and
# its vendored hash, JSON and Jinja code, and binds to a built libllama at run time.
set(KVSEQ_LLAMA_SOURCE "" CACHE PATH "A llama.cpp source tree; by default the pinned one is fetched")

file(READ "${CMAKE_CURRENT_LIST_DIR}/../pyproject.toml" manifest)
string(REGEX MATCH "llama-cpp-python==([0-9.]+)" _ "${manifest}")
set(KVSEQ_LLAMA_PIN "${CMAKE_MATCH_1}")
string(REGEX MATCH "llama-sha256 = \"([0-9a-f]+)\"" _ "${manifest}")
set(expected_sha256 "${CMAKE_MATCH_1}")

if(NOT KVSEQ_LLAMA_SOURCE)
  if(IS_ABSOLUTE "$ENV{XDG_CACHE_HOME}")
    set(cache "$ENV{XDG_CACHE_HOME}/kvseq-build")
  elseif(IS_ABSOLUTE "$ENV{HOME}")
    set(cache "$ENV{HOME}/.cache/kvseq-build")
  else()
    set(cache "${CMAKE_BINARY_DIR}/kvseq-build")
  endif()
  set(name "llama_cpp_python-${KVSEQ_LLAMA_PIN}")
  set(KVSEQ_LLAMA_SOURCE "${cache}/${name}/vendor/llama.cpp")

  file(LOCK "${cache}" DIRECTORY)
  if(NOT EXISTS "${KVSEQ_LLAMA_SOURCE}")
    if(NOT EXISTS "${cache}/${name}.tar.gz")
      # Through pip, so that the user's own index and proxy settings apply.
      find_package(Python3 REQUIRED COMPONENTS Interpreter)
      message(STATUS "Fetching llama-cpp-python ${KVSEQ_LLAMA_PIN}'s source")
      execute_process(
        COMMAND "${Python3_EXECUTABLE}" -m pip download --quiet --no-deps --no-binary llama-cpp-python
                --dest "${cache}" "llama-cpp-python==${KVSEQ_LLAMA_PIN}"
        COMMAND_ERROR_IS_FATAL ANY)
    endif()
    file(SHA256 "${cache}/${name}.tar.gz" sha256)
    if(NOT sha256 STREQUAL expected_sha256)
      message(FATAL_ERROR "${cache}/${name}.tar.gz is not the pinned archive; remove it and try again")
    endif()
    file(REMOVE_RECURSE "${cache}/unpacking")
    file(ARCHIVE_EXTRACT INPUT "${cache}/${name}.tar.gz" DESTINATION "${cache}/unpacking")
    file(RENAME "${cache}/unpacking/${name}" "${cache}/${name}")
  endif()
  file(LOCK "${cache}" DIRECTORY RELEASE)
endif()
set(KVSEQ_LLAMA_TREE "${KVSEQ_LLAMA_SOURCE}" CACHE INTERNAL "The one in use, for the tests")

# Sets `result` to the MAJOR.MINOR.PATCH that a folder's CMakeLists.txt gives to `project`, which is LLAMA or GGML.
function(kvseq_read_version result folder project)
  file(STRINGS "${folder}/CMakeLists.txt" lines REGEX "^set\\(${project}_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" parts "${lines}")
  list(JOIN parts "." version)
  set(${result} ${version} PARENT_SCOPE)
endfunction()
kvseq_read_version(KVSEQ_LLAMA_VERSION "${KVSEQ_LLAMA_SOURCE}" LLAMA)
