file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kvseq-tests ${sources})
target_link_libraries(kvseq-tests PRIVATE kvseq_core)
target_compile_options(kvseq-tests PRIVATE -O1)
