#include "emulated_launch.h"

#include <cstring>

#include "cuda/arguments.h"
#include "cuda/broadcast_sum.h"

namespace {

template <class Arguments>
std::function<void()> bound(void* kernel, const emulator::Grid& grid, const void* given) {
  return [=, arguments = *static_cast<const Arguments*>(given)] {
    const emulator::Schedule schedule{false, true, 0};
    emulator::run_grid(grid, schedule,
                       [&] { reinterpret_cast<void (*)(Arguments)>(kernel)(arguments); });
  };
}

}  // namespace

void bind_launch(const char* name, void* kernel, const emulator::Grid& grid, const void* arguments,
                 std::function<void()>& work) {
  if (std::strstr(name, "SumArguments")) {
    work = bound<normonnx::cuda::SumArguments>(kernel, grid, arguments);
  } else {
    work = bound<normonnx::cuda::Arguments>(kernel, grid, arguments);
  }
}
