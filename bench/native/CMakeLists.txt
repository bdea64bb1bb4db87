# kvseq-bench: the benchmarks that need kvseq's internals. They compile in batches, so a name that is local to one file
# must still be unique in this folder.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kvseq-bench ${sources})
target_link_libraries(kvseq-bench PRIVATE kvseq_calibrate kvseq_calibrate_automatic kvseq_fixtures)
target_compile_options(kvseq-bench PRIVATE -O1)
set_target_properties(kvseq-bench PROPERTIES UNITY_BUILD ON)
