# Fails if a source in FOLDER includes a header of ours that is in none of the VISIBLE folders. See layers.cmake.
cmake_minimum_required(VERSION 3.24)

file(GLOB files ${FOLDER}/*.cpp ${FOLDER}/*.h)
foreach(file ${files})
  file(STRINGS ${file} lines REGEX "^ *# *include *\".*/.*\"")
  foreach(line ${lines})
    string(REGEX MATCH "\"((.*)/[^/]*)\"" _ "${line}")
    if(NOT CMAKE_MATCH_2 IN_LIST VISIBLE)
      list(JOIN VISIBLE ", " allowed)
      message(SEND_ERROR "${file} includes ${CMAKE_MATCH_1}, but its layer may only use: ${allowed}")
    endif()
  endforeach()
endforeach()
