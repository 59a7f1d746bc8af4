// How a stand-in libcudart has the emulator run a kernel that nvcc's build of the library launches.
#pragma once

#include <functional>

#include "scheduler.h"

// Sets `work` to the launch, with a copy of its arguments. `kernel` is the symbol `name`.
extern "C" void bind_launch(const char* name, void* kernel, const emulator::Grid& grid,
                            const void* arguments, std::function<void()>& work);
