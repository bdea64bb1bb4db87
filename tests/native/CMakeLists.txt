file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kvseq-tests ${sources})
target_link_libraries(kvseq-tests PRIVATE kvseq_core)
target_compile_options(kvseq-tests PRIVATE -O1)
set_target_properties(kvseq-tests PROPERTIES UNITY_BUILD ON)

# Those that need no SQLite, for a cross build.
list(FILTER sources EXCLUDE REGEX "/(store|faults|cores)\\.cpp$")
add_executable(kvseq-codec-tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kvseq-codec-tests PRIVATE kvseq_codec)
target_compile_options(kvseq-codec-tests PRIVATE -O1)
set_target_properties(kvseq-codec-tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or clang-tidy reads each file twice
