# The folders here mirror those of native/. None of these tests needs libllama.
function(kvseq_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program "" "" "FOLDERS;LINKS")
  list(TRANSFORM program_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${program_FOLDERS})
  add_executable(${name} main.cpp ${sources})
  target_link_libraries(${name} PRIVATE kvseq_fixtures ${program_LINKS})
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
endfunction()

kvseq_test_program(kvseq-tests FOLDERS base entropy kernels state codec store LINKS kvseq_store)

# Those that need no SQLite, for a cross build.
kvseq_test_program(kvseq-codec-tests FOLDERS entropy kernels state codec)
set_target_properties(kvseq-codec-tests PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
