// One call on the CPU, and how it is cut into tasks. The cuts depend only on the shape, so results
// do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/backend.h"
#include "cpu/loops.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace normonnx::cpu {

// In elements: a few microseconds of work, which is what handing it to another thread is worth.
constexpr int64_t kTaskSize = 24576;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many items of `size` elements fit `budget`: one at least.
inline int64_t how_many(int64_t budget, int64_t size) {
  return std::max<int64_t>(1, budget / size);
}

// Calls step(first, count) on consecutive ranges of at most `most` that cover [begin, end).
template <class Step>
void for_ranges(int64_t begin, int64_t end, int64_t most, Step step) {
  for (int64_t first = begin; first < end; first += most) step(first, std::min(most, end - first));
}

inline Affine<double> unit_map(const Problem& p, const Moments<double>& moments) {
  return {moments.mean, normalizer(p, moments), 0};
}

struct Job {
  const Problem& p;
  const Loops loops;
  const Resources& resources;
  const Traffic traffic;

  // Calls task(first, count) on ranges of at most `most` that cover [0, total), in parallel.
  template <class Task>
  void parallel(int64_t total, int64_t most, Task task) const {
    auto run = [&](size_t index) {
      const int64_t first = static_cast<int64_t>(index) * most;
      task(first, std::min(most, total - first));
#ifdef __SSE2__
      if (traffic == Traffic::Streamed)
        _mm_sfence();  // Streamed stores are not ordered like others.
#endif
    };
    const size_t count = ceil_div(total, most);
    if (count > 1 && resources.parallel_for) {
      const auto call = [](void* data, size_t index) {
        (*static_cast<decltype(run)*>(data))(index);
      };
      resources.parallel_for(resources.pool, call, &run, count);
    } else {
      for (size_t index = 0; index < count; ++index) run(index);
    }
  }
};

size_t planes_scratch_bytes(const Problem& p);
size_t columns_scratch_bytes(const Problem& p);

void run_planes(const Job& job);
void run_spans(const Job& job);
void run_columns(const Job& job);

}  // namespace normonnx::cpu
