# kvseq_layer(FOLDER [HOT] [PROGRAM] [USES FOLDER...]) makes the static library, or the program, of one folder under
# native/. The target's name is kvseq_FOLDER, with any slash as an underscore.
#
# The folder may include the layers that it USES, and those that they use. Any other include fails the build. A layer
# must be declared before it is used, so there can be no cycle.
#
# A folder compiles several times sooner as one batch of files, so a name that is local to a file must still be unique in
# its folder. CMake leaves a file out of the batch if it has options of its own.
#
# HOT layers hold the arithmetic, and are fully optimized. The others get -O1, or under a sanitizer nothing.
function(kvseq_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "HOT;PROGRAM" "" "USES")
  string(REPLACE "/" "_" target "kvseq_${folder}")
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  file(GLOB headers CONFIGURE_DEPENDS ${folder}/*.h)
  if(layer_PROGRAM)
    add_executable(${target} ${sources})
  else()
    add_library(${target} STATIC ${sources})
  endif()
  target_link_libraries(${target} PUBLIC kvseq_flags)

  set(visible ${folder})
  foreach(used_folder ${layer_USES})
    string(REPLACE "/" "_" used_target "kvseq_${used_folder}")
    get_target_property(visible_there ${used_target} KVSEQ_VISIBLE_FOLDERS)
    list(APPEND visible ${visible_there})
    target_link_libraries(${target} PUBLIC ${used_target})
  endforeach()
  list(REMOVE_DUPLICATES visible)
  set_target_properties(${target} PROPERTIES KVSEQ_VISIBLE_FOLDERS "${visible}")

  set(checker ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_includes.cmake)
  add_custom_command(OUTPUT ${target}.checked
    COMMAND ${CMAKE_COMMAND} "-DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/${folder}" "-DVISIBLE=${visible}" -P ${checker}
    COMMAND ${CMAKE_COMMAND} -E touch ${target}.checked
    DEPENDS ${sources} ${headers} ${checker}
    COMMENT "Checking the includes of ${folder}/"
    VERBATIM)
  target_sources(${target} PRIVATE ${target}.checked)

  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(NOT layer_HOT)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  elseif(KVSEQ_SANITIZE)
    target_compile_options(${target} PRIVATE -O1)
  endif()
endfunction()
