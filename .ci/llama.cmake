# Shortens llama.cpp's build. CMake reads this after each project().
set(LLAMA_BUILD_COMMON OFF)  # only its own programs use that library
if(PROJECT_NAME STREQUAL "ggml")  # the arithmetic
  set(CMAKE_CXX_FLAGS_RELEASE "-O3 -DNDEBUG")
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
endif()
