// A thread's share of the spans. ORT does not say how many threads it has, and a pipeline pays for
// every restart. So the spans are cut into chunks, and a thread that ends one goes on into the next
// unless another thread has started there.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/problem.h"

namespace normonnx::cpu {

struct Chunks {
  static constexpr int64_t kMaxCount = 256;

  int64_t spans;
  int64_t spans_per_chunk;  // Whole batches.
  std::atomic<bool> is_taken[kMaxCount] = {};
};

// Holds the spans [begin, end), and none at first.
class Stretch {
 public:
  Stretch(Chunks& chunks, int64_t chunk)
      : begin(chunk * chunks.spans_per_chunk), end(begin), chunks_(chunks), next_(chunk) {}

  // Takes the next chunk, if it is free.
  NORMONNX_INLINE bool extend() {
    if (end == chunks_.spans) return false;
    std::atomic<bool>& is_taken = chunks_.is_taken[next_];
    if (is_taken.load(std::memory_order_relaxed)) return false;
    if (is_taken.exchange(true, std::memory_order_relaxed)) return false;
    ++next_;
    end += chunks_.spans_per_chunk;
    if (end > chunks_.spans) end = chunks_.spans;
    return true;
  }

  const int64_t begin;
  int64_t end;

 private:
  Chunks& chunks_;
  int64_t next_;
};

}  // namespace normonnx::cpu
