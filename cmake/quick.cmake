# Included in llama.cpp's project by a quick build of the server, which is otherwise not optimized. Loading a
# model, tokenizing and sampling are in this one target, and would slow every test.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
