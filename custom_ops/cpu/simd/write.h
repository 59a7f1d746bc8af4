// The loops that produce output. Each element is read before it is written, so all run in place.
#pragma once

#include <type_traits>

#include "cpu/loops.h"
#include "cpu/simd/activations.h"
#include "cpu/simd/memory.h"

namespace normonnx::cpu {
namespace {

// Shorter runs gain less from aligned stores than they pay for a second partial vector.
constexpr int64_t kMinAlignedRun = 16 * kLanes;

// y[i] = map(x[i], i, lanes) over one run.
template <class T, class Map>
NORMONNX_INLINE void write_run(const T* x, T* y, int64_t length, Extent extent, WriteHints hints,
                               Map map) {
  int64_t done = 0;
  const auto step = [&](int64_t i, const auto& lanes) NORMONNX_LAMBDA {
    i += done;
    prefetch(x + i, hints.ahead);
    store(y + i, map(load(x + i, lanes), i, lanes), lanes);
  };
  const int64_t head = -(reinterpret_cast<uintptr_t>(y) / sizeof(T)) % kLanes;
  if (head && length >= kMinAlignedRun) {
    step(0, Part(head));
    done = head;
    extent = Extent(length - head);
  }
  int64_t from = 0;
  if constexpr (std::is_same_v<T, float>) {
    if (hints.bypass_cache && reinterpret_cast<uintptr_t>(y + done) % sizeof(Vec) == 0) {
      for (; from < extent.whole; from += kLanes) step(from, Streamed{});
    }
  }
  extent.each(step, from);
}

struct Map {
  Vec centre, scale, shift;

  NORMONNX_INLINE Vec operator()(Vec x) const { return xsimd::fma(x - centre, scale, shift); }
};

NORMONNX_INLINE Map run_map(const Tile& tile, int64_t i) {
  return {tile.centre[i], tile.scale[i], tile.shift[i]};
}

template <class T, Activation kActivation>
void write_planes(const Problem& p, const Block& planes, const Tile& tile, int64_t channel,
                  WriteHints hints) {
  const Block block = planes;  // A copy, which stores cannot alias.
  const T* x = static_cast<const T*>(p.x) + block.start;
  T* y = static_cast<T*>(p.y) + block.start;
  const Extent extent(block.length);
  for (int64_t i = 0; i < block.count; ++i) {
    const Map map = run_map(tile, i);
    const Activate<kActivation> activate(p, channel);
    write_run(x + i * block.stride, y + i * block.stride, block.length, extent, hints,
              [&](Vec v, int64_t, const auto&) NORMONNX_LAMBDA { return activate(map(v)); });
    if (++channel == p.middle) channel = 0;
  }
}

// A parameter along a row. One that is constant there, or absent, is read from a filled vector by
// masking the index, so that one loop serves all three cases.
class RowParameter {
 public:
  NORMONNX_INLINE RowParameter(const Parameter& parameter, int64_t column, float* filled)
      : parameter_(parameter),
        column_(column),
        mask_(-parameter.stride),
        filled_(filled),
        values_(filled) {
    store(filled, Vec(0));
  }

  NORMONNX_INLINE void seek(int64_t row) {
    if (mask_) {
      values_ = parameter_.slice(row) + column_;
    } else if (parameter_.data) {
      store(filled_, Vec(*parameter_.slice(row)));
    }
  }

  template <class Lanes>
  NORMONNX_INLINE Vec at(int64_t i, const Lanes& lanes) const {
    return load(values_ + (i & mask_), lanes);
  }

 private:
  const Parameter& parameter_;
  const int64_t column_;
  const int64_t mask_;
  float* const filled_;
  const float* values_;
};

template <class T, Activation kActivation>
void write_rows(const Problem& p, const void* source, const Block& rows, const Tile& tile,
                int64_t row, int64_t column, WriteHints hints) {
  const Block block = rows;
  const T* x = static_cast<const T*>(source) + block.start;
  T* y = static_cast<T*>(p.y) + block.start;
  const Extent extent(block.length);
  const Activate<kActivation> activate(p, 0);
  alignas(Vec) float filled[2][kLanes];
  RowParameter scale(p.scale, column, filled[0]), bias(p.bias, column, filled[1]);
  const bool rows_differ = p.scale.slices > 1 || p.bias.slices > 1;
  for (int64_t i = 0; i < block.count; ++i) {
    if (i == 0 || rows_differ) {
      scale.seek(row + i);
      bias.seek(row + i);
    }
    const Map map = run_map(tile, i);
    write_run(x + i * block.stride, y + i * block.stride, block.length, extent, hints,
              [&](Vec v, int64_t j, const auto& lanes) NORMONNX_LAMBDA {
                return activate(xsimd::fma(map(v), scale.at(j, lanes), bias.at(j, lanes)));
              });
  }
}

template <class T, Activation kActivation>
void write_columns(const Problem& p, const Block& rows, const Tile& tile, Parameter scales,
                   Parameter biases, WriteHints hints) {
  const Block block = rows;
  const T* x = static_cast<const T*>(p.x) + block.start;
  T* y = static_cast<T*>(p.y) + block.start;
  const Extent extent(block.length);
  const Activate<kActivation> activate(p, 0);
  for (int64_t i = 0; i < block.count; ++i) {
    const Vec scale = scales.data ? scales.at(0, i) : 1, bias = biases.data ? biases.at(0, i) : 0;
    write_run(x + i * block.stride, y + i * block.stride, block.length, extent, hints,
              [&](Vec v, int64_t j, const auto& lanes) NORMONNX_LAMBDA {
                const Map map{load(tile.centre + j, lanes), load(tile.scale + j, lanes),
                              load(tile.shift + j, lanes)};
                return activate(xsimd::fma(map(v), scale, bias));
              });
  }
}

template <class T>
void add_residual(const Problem& p, int64_t start, int64_t length, void* out) {
  const T* x = static_cast<const T*>(p.x) + start;
  const T* residual = static_cast<const T*>(p.residual) + start;
  T* sum = static_cast<T*>(out) + start;
  Extent(length).each([&](int64_t i, const auto& lanes) NORMONNX_LAMBDA {
    store(sum + i, load(x + i, lanes) + load(residual + i, lanes), lanes);
  });
}

}  // namespace
}  // namespace normonnx::cpu
