set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(llama ${KVSEQ_LLAMA_SOURCE})

# What every target of ours is compiled with.
add_library(kvseq_flags INTERFACE)
target_compile_features(kvseq_flags INTERFACE cxx_std_17)
target_include_directories(kvseq_flags INTERFACE . include)
target_include_directories(kvseq_flags SYSTEM INTERFACE ${llama}/vendor ${llama}/vendor/hash)
# Without contraction, every CPU rounds the codec's arithmetic alike. The other two only allow vectorizing.
target_compile_options(kvseq_flags INTERFACE -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra
  -Wno-psabi -Wno-missing-field-initializers $<$<BOOL:${KVSEQ_WERROR}>:-Werror>)
target_link_libraries(kvseq_flags INTERFACE Threads::Threads)
if(KVSEQ_SANITIZE)
  target_compile_options(kvseq_flags INTERFACE -fsanitize=${KVSEQ_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(kvseq_flags INTERFACE -fsanitize=${KVSEQ_SANITIZE})
  if(KVSEQ_SANITIZE MATCHES address)
    target_compile_definitions(kvseq_flags INTERFACE KVSEQ_ASAN)
  endif()
endif()

# ---- The layers that need no libllama. docs/architecture.md says what each is for. ----

include(../cmake/layers.cmake)
kvseq_layer(base HOT)
target_sources(kvseq_base PRIVATE ${llama}/vendor/hash/sha256/sha256.c)
set_source_files_properties(${llama}/vendor/hash/sha256/sha256.c PROPERTIES COMPILE_OPTIONS -w)
find_package(Iconv REQUIRED)
target_link_libraries(kvseq_base PRIVATE Iconv::Iconv)
if(APPLE)
  target_link_libraries(kvseq_base PRIVATE "-framework IOKit")
endif()
kvseq_layer(entropy/rans HOT USES base)
kvseq_layer(entropy HOT USES entropy/rans)
kvseq_layer(kernels HOT USES base)
kvseq_layer(state HOT USES base)
kvseq_layer(codec/common HOT USES kernels state)
kvseq_layer(codec/lossless HOT USES codec/common entropy)
kvseq_layer(codec/lossy HOT USES codec/common entropy)
kvseq_layer(codec/lossy/encoder HOT USES codec/lossy)
kvseq_layer(codec HOT USES codec/lossless codec/lossy/encoder)

kvseq_layer(store USES base)
target_include_directories(kvseq_store SYSTEM PRIVATE ${KVSEQ_SQLITE_INCLUDE})
target_link_libraries(kvseq_store PRIVATE ${KVSEQ_SQLITE_LIBRARY})

include(../cmake/ggml.cmake)
kvseq_layer(options USES store)
target_link_libraries(kvseq_options PUBLIC kvseq_ggml)
kvseq_layer(model USES codec options)
kvseq_layer(engine USES model)
kvseq_layer(cache USES engine)
kvseq_layer(remote USES cache)
kvseq_layer(session USES remote)
kvseq_layer(admin USES remote)

kvseq_layer(calibrate/algebra HOT USES kernels)
target_include_directories(kvseq_calibrate_algebra SYSTEM PRIVATE ${KVSEQ_EIGEN_INCLUDE})
kvseq_layer(calibrate/common HOT USES calibrate/algebra model)
kvseq_layer(calibrate/automatic USES calibrate/common cache)
target_compile_definitions(kvseq_calibrate_automatic PRIVATE KVSEQ_VERSION="${PROJECT_VERSION}")
# This file holds arithmetic too. Having options of its own also keeps it out of the layer's batch.
set_property(SOURCE calibrate/automatic/transformer.cpp PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

# ---- The layers that call libllama. Only they can include llama.h. ----

kvseq_layer(llama USES engine)
target_include_directories(kvseq_llama SYSTEM PUBLIC ${llama}/include)
target_link_libraries(kvseq_llama PRIVATE ${CMAKE_DL_LIBS})
# Where a wheel's packages lie, seen from the prefix that its command is installed under.
set(site_packages "lib")
if(SKBUILD)
  execute_process(OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND ${Python_EXECUTABLE} -c
    "import os, sysconfig as s; print(os.path.relpath(s.get_path('platlib'), os.path.dirname(s.get_path('scripts'))))")
endif()
target_compile_definitions(kvseq_llama PRIVATE
  KVSEQ_LLAMA_PIN="${KVSEQ_LLAMA_PIN}" KVSEQ_LLAMA_VERSION="${KVSEQ_LLAMA_VERSION}"
  KVSEQ_LLAMA_LIB_DIR="${KVSEQ_LLAMA_LIB_DIR}" KVSEQ_SITE_PACKAGES="${site_packages}")

kvseq_layer(statefile USES llama)

kvseq_layer(calibrate/gradient HOT USES calibrate/common llama)
kvseq_layer(calibrate USES calibrate/gradient)
target_compile_definitions(kvseq_calibrate PRIVATE KVSEQ_VERSION="${PROJECT_VERSION}")

kvseq_layer(api USES session admin statefile calibrate calibrate/automatic)
target_compile_definitions(kvseq_api PRIVATE KVSEQ_VERSION="${PROJECT_VERSION}")

add_library(kvseq SHARED $<TARGET_OBJECTS:kvseq_api>)
target_link_libraries(kvseq PRIVATE kvseq_api)
# A thread may outlive its session, so dlclose() must leave the code in place. macOS does so for any library that has
# thread-local variables, as this one has.
if(NOT APPLE)
  target_link_options(kvseq PRIVATE LINKER:-z,nodelete)
endif()
target_include_directories(kvseq PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

# ---- The command ----

include(../cmake/chat.cmake)
kvseq_layer(cli PROGRAM USES api)
set_target_properties(kvseq_cli PROPERTIES OUTPUT_NAME kvseq)
target_link_libraries(kvseq_cli PRIVATE kvseq_chat)

if(SKBUILD)
  install(TARGETS kvseq LIBRARY DESTINATION pykvseq COMPONENT python)
  file(WRITE ${CMAKE_BINARY_DIR}/llama-pin.txt "${KVSEQ_LLAMA_PIN}\n")
  install(FILES include/kvseq.h ${CMAKE_BINARY_DIR}/llama-pin.txt DESTINATION pykvseq COMPONENT python)
  install(TARGETS kvseq_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  include(GNUInstallDirs)
  install(TARGETS kvseq EXPORT kvseqConfig)
  install(EXPORT kvseqConfig NAMESPACE kvseq:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/kvseq)
  install(TARGETS kvseq_cli)
  install(FILES include/kvseq.h TYPE INCLUDE)
endif()
