# The folders here mirror those of native/, and support/ has a fake engine and host. None of this needs libllama.
function(kvseq_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program "" "" "FOLDERS;LINKS")
  add_executable(${name} main.cpp)
  foreach(folder ${program_FOLDERS})
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    target_sources(${name} PRIVATE ${sources})
  endforeach()
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE kvseq_fixtures ${program_LINKS})
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
endfunction()

set(codec_folders entropy kernels state codec)
set(policy_folders support cache remote session admin)
kvseq_test_program(kvseq-tests FOLDERS ${codec_folders} base store ${policy_folders} LINKS kvseq_session kvseq_admin)

# Two subsets: one that needs no SQLite, for a cross build; and the cache's threads, for ThreadSanitizer.
kvseq_test_program(kvseq-codec-tests FOLDERS ${codec_folders})
kvseq_test_program(kvseq-policy-tests FOLDERS ${policy_folders} LINKS kvseq_session kvseq_admin)
set_target_properties(kvseq-codec-tests kvseq-policy-tests PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
