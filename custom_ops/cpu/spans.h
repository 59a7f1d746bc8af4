// Schedules norms whose statistics cover one contiguous span each: rows, groups and instances.
#pragma once

#include "cpu/job.h"

namespace normonnx::cpu {

// `Spans` supplies:
//   const void* prepare(start, length)   readies these elements, and returns the tensor to measure
//   void write_short(first, count, tile) writes whole spans, from their entries in the tile
//   void write_long(span, moments, from, length)   writes a piece of one span
template <class Spans>
class SpanSchedule {
 public:
  SpanSchedule(const Job& job, int64_t length, const Spans& spans)
      : job_(job), length_(length), count_(job.p.size() / length), spans_(spans) {}

  void run() const {
    if (length_ <= kMaxRun) {
      run_short();
    } else if (count_ >= kEnoughSpans || length_ < 4 * kTaskSize) {
      run_long();
    } else {
      for (int64_t span = 0; span < count_; ++span) run_split(span);
    }
  }

 private:
  static constexpr int64_t kEnoughSpans = 16;
  static constexpr int64_t kMaxPieces = 256;

  Moments<double> measure(int64_t start, int64_t length) const {
    return job_.measure(spans_.prepare(start, length), start, length);
  }

  void run_short() const {
    int64_t per_tile = std::min(Tile::kCapacity, how_many(kTileSize, length_));
    if (per_tile > 16) per_tile &= -16;  // Whole vectors of statistics.
    const int64_t per_task = per_tile * how_many(kTaskSize, per_tile * length_);
    job_.parallel(count_, per_task, [&](int64_t begin, int64_t spans) {
      Tile tile;
      for_ranges(begin, begin + spans, per_tile, [&](int64_t first, int64_t count) {
        const void* x = spans_.prepare(first * length_, count * length_);
        job_.loops.measure_runs(job_.p, x, {first * length_, count, length_, length_}, tile);
        spans_.write_short(first, count, tile);
      });
    });
  }

  void run_long() const {
    job_.parallel(count_, how_many(kTaskSize, length_), [&](int64_t first, int64_t count) {
      for (int64_t span = first; span < first + count; ++span) {
        spans_.write_long(span, measure(span * length_, length_), 0, length_);
      }
    });
  }

  // Too few spans to occupy the threads, so they share each one.
  void run_split(int64_t span) const {
    const int64_t piece = kTaskSize * ceil_div(length_, kTaskSize * kMaxPieces);
    Moments<double> pieces[kMaxPieces], total{};
    job_.parallel(length_, piece, [&](int64_t from, int64_t length) {
      pieces[from / piece] = measure(span * length_ + from, length);
    });
    for (int64_t i = 0; i < ceil_div(length_, piece); ++i) total = merge(total, pieces[i]);
    job_.parallel(length_, piece, [&](int64_t from, int64_t length) {
      spans_.write_long(span, total, from, length);
    });
  }

  const Job& job_;
  const int64_t length_;
  const int64_t count_;
  const Spans& spans_;
};

}  // namespace normonnx::cpu
