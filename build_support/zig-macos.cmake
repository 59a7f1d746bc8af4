# Cross-compiles for macOS on arm64, with the Clang and the headers in PyPI's ziglang.
# Set ZIG to its program. For x86-64, Zig's runtime lacks what __builtin_cpu_supports links to.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG)
set(CMAKE_CXX_COMPILER ${ZIG} c++ -target aarch64-macos)
# CMake insists on this tool, which only an install would use.
set(CMAKE_INSTALL_NAME_TOOL false)
