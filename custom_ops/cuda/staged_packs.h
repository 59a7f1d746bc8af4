// One thread's share of X: evenly spaced packs, held in shared memory from their one read until
// their write. No other thread touches them, so they need no barrier.
//
// Registers would do for short rows, but only with a kernel per row length. This way the count is
// a run-time value, and every load of a block is in flight at once.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/arguments.h"
#include "cuda/pack.h"

namespace normonnx::cuda {

template <class T, int kWidth>
class StagedPacks {
 public:
  using Packed = Pack<T, kWidth>;
  using Values = Floats<kWidth>;

  struct PackSums {
    Values sums;
    Values squares;
  };

  // `first` and `step` count packs from the start of X.
  NORMONNX_DEVICE StagedPacks(const Arguments& a, int64_t first, int64_t step, int count)
      : p_(a.problem),
        staged_(reinterpret_cast<Packed*>(shared_memory() + a.plan.workspace_bytes) +
                thread_index()),
        staged_step_(block_threads()),
        first_(first),
        step_(step),
        count_(count) {}

  NORMONNX_DEVICE int count() const { return count_; }

  NORMONNX_DEVICE void start_load() const {
    if (kWidth > 1 && has_async_copy()) {
      const auto* x = static_cast<const Packed*>(p_.x);
      int64_t at = first_;
      NORMONNX_NO_UNROLL
      for (int k = 0; k < count_; ++k, at += step_) copy_async(&staged(k), x + at);
    } else {
      read_in_batches<kXBatch>(p_.x, [&](int k, const Packed& pack) { staged(k) = pack; });
    }
  }

  // In place of start_load, where the block has staged these packs in X's own order.
  NORMONNX_DEVICE void take_loaded(T* first) {
    staged_ = reinterpret_cast<Packed*>(first);
    staged_step_ = static_cast<int>(step_);
  }

  NORMONNX_DEVICE void finish_load() const { await_copies(); }

  // Holds X + residual, rounded to T, and also stores it at `sum` unless that is null.
  NORMONNX_DEVICE void finish_load_with_residual(void* sum) const {
    read_in_batches<kResidualBatch>(p_.residual, [&](int k, const Packed& pack) {
      await_copies();
      const Values x = values(k), residual = convert<float>(pack);
      const Packed added = make_pack<T, kWidth>([&](int i) { return x[i] + residual[i]; });
      staged(k) = added;
      if (sum) static_cast<Packed*>(sum)[offset(k)] = added;
    });
  }

  NORMONNX_DEVICE Values sums() const {
    Values sums{};
    NORMONNX_NO_UNROLL
    for (int k = 0; k < count_; ++k) {
      const Values x = values(k);
      NORMONNX_UNROLL
      for (int i = 0; i < kWidth; ++i) sums[i] += x[i];
    }
    return sums;
  }

  NORMONNX_DEVICE PackSums centred_sums(const Values& pivots) const {
    PackSums totals{};
    NORMONNX_NO_UNROLL
    for (int k = 0; k < count_; ++k) {
      const Values x = values(k);
      NORMONNX_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float distance = x[i] - pivots[i];
        totals.sums[i] += distance;
        totals.squares[i] += distance * distance;
      }
    }
    return totals;
  }

  // Stores map(k, values of pack k) to Y, for k from `begin` up to `end`.
  template <class Map>
  NORMONNX_DEVICE void store(int begin, int end, Map map) const {
    Packed* y = static_cast<Packed*>(p_.y);
    int64_t at = offset(begin);
    NORMONNX_NO_UNROLL
    for (int k = begin; k < end; ++k, at += step_) y[at] = convert<T>(map(k, values(k)));
  }

 private:
  // As many packs as the registers hold without spilling.
  static constexpr int kXBatch = kWidth > 1 ? 4 : 16, kResidualBatch = kWidth > 1 ? 4 : 8;

  // A pack as whole registers. The compiler would take a batch of 16-bit packs apart.
  using Bits = std::conditional_t<(kWidth > 1), Pack<uint32_t, kVectorBytes / 4>, Packed>;

  static NORMONNX_DEVICE Packed from_bits(const Bits& bits) {
    Packed pack;
    memcpy(static_cast<void*>(&pack), &bits, sizeof pack);
    return pack;
  }

  NORMONNX_DEVICE int64_t offset(int k) const { return first_ + k * step_; }
  // Neighbouring threads hold neighbouring packs, so that no two meet in a bank.
  NORMONNX_DEVICE Packed& staged(int k) const { return staged_[k * staged_step_]; }
  NORMONNX_DEVICE Values values(int k) const { return convert<float>(staged(k)); }

  // Starts several loads before it uses the first, so that their latencies overlap.
  template <int kBatch, class Use>
  NORMONNX_DEVICE void read_in_batches(const void* tensor, Use use) const {
    NORMONNX_NO_UNROLL
    for (int k = 0; k < count_; k += kBatch) {
      Bits batch[kBatch] = {};
      int64_t at = offset(k);
      NORMONNX_UNROLL
      for (int b = 0; b < kBatch; ++b, at += step_) {
        if (k + b < count_) batch[b] = static_cast<const Bits*>(tensor)[at];
      }
      NORMONNX_UNROLL
      for (int b = 0; b < kBatch; ++b) {
        if (k + b < count_) use(k + b, from_bits(batch[b]));
      }
    }
  }

  const Problem& p_;
  Packed* staged_;
  int staged_step_;
  const int64_t first_;
  const int64_t step_;
  const int count_;
};

}  // namespace normonnx::cuda
