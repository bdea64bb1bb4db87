cmake_minimum_required(VERSION 3.24)
project(roundtrip C)

find_package(kvseq REQUIRED)
add_executable(roundtrip roundtrip.c)
target_link_libraries(roundtrip PRIVATE kvseq::kvseq)
