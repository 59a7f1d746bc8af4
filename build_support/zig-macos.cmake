# Cross-compiles for macOS, with the Clang and the headers in PyPI's ziglang.
# Set ZIG to its program, and CMAKE_SYSTEM_PROCESSOR to aarch64 or x86_64.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG CMAKE_SYSTEM_PROCESSOR)
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target ${CMAKE_SYSTEM_PROCESSOR}-macos)
# CMake insists on this tool, which only an install would use.
set(CMAKE_INSTALL_NAME_TOOL false)
# Unlike Clang's own driver, Zig's does not take -mavx512f to imply 512-bit registers.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(CMAKE_CXX_FLAGS_INIT -mevex512)
endif()
