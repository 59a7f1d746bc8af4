// Compiled once per instruction set, with NORMONNX_LOOPS naming the function that it defines.
#include "cpu/loops.h"

#include "cpu/simd/measure.h"
#include "cpu/simd/write.h"

namespace normonnx::cpu {
namespace {

template <class T>
using Measure = void(const Problem&, const T*, Block, Tile&);

template <class T, Measure<T> kCentred, Measure<T> kUncentred>
void measure(const Problem& p, const void* x, const Block& block, Tile& tile) {
  (p.is_centred() ? kCentred : kUncentred)(p, static_cast<const T*>(x) + block.start, block, tile);
}

template <class T, Activation kActivation>
Loops loops_for() {
  Loops loops{};
  loops.measure_runs = measure<T, measure_runs<true, T>, measure_runs<false, T>>;
  loops.measure_columns = measure<T, measure_columns<true, T>, measure_columns<false, T>>;
  loops.add_residual = add_residual<T>;
  loops.write_planes = write_planes<T, kActivation>;
  if constexpr (kActivation != Activation::Snake) {
    loops.write_rows = write_rows<T, kActivation>;
    loops.write_columns = write_columns<T, kActivation>;
  }
  return loops;
}

template <class T>
Loops loops_for(Activation activation) {
  // clang-format off
  switch (activation) {
    case Activation::Relu: return loops_for<T, Activation::Relu>();
    case Activation::LeakyRelu: return loops_for<T, Activation::LeakyRelu>();
    case Activation::Silu: return loops_for<T, Activation::Silu>();
    case Activation::Gelu: return loops_for<T, Activation::Gelu>();
    case Activation::GeluTanh: return loops_for<T, Activation::GeluTanh>();
    case Activation::Snake: return loops_for<T, Activation::Snake>();
    case Activation::None: break;
  }
  // clang-format on
  return loops_for<T, Activation::None>();
}

}  // namespace

Loops NORMONNX_LOOPS(DType dtype, Activation activation) {
  if (dtype == DType::Float16) return loops_for<Float16>(activation);
  if (dtype == DType::BFloat16) return loops_for<BFloat16>(activation);
  return loops_for<float>(activation);
}

}  // namespace normonnx::cpu
