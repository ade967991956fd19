# Tiller's setup has CMake read this where llama.cpp's build comes to ggml.
# An older GCC's header says that ldtilecfg reads 8 bytes, not 64. It drops the other stores, and AMX then faults.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-dse;-fno-tree-dse>")
endif()
