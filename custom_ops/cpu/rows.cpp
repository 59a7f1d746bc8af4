// Layer, RMS and weight norm over contiguous rows.
#include "cpu/spans.h"

namespace normonnx::cpu {
namespace {

struct Rows {
  const Job& job;
  const Problem& p = job.p;
  // Where nobody asked for the sum, it waits in Y.
  void* const sum = p.sum ? p.sum : p.y;
  const void* const source = p.residual ? sum : p.x;

  const void* prepare(int64_t start, int64_t length) const {
    if (p.residual) job.loops.add_residual(p, start, length, sum);
    return source;
  }

  void write_short(int64_t first, int64_t count, const Tile& tile) const {
    job.loops.write_rows(p, source, {first * p.middle, count, p.middle, p.middle}, tile, first, 0,
                         job.hints(count * p.middle));
  }

  void write_long(int64_t row, const Moments<double>& moments, int64_t from, int64_t length) const {
    Tile tile;
    tile.set(0, to_float(unit_map(p, moments)));
    job.loops.write_rows(p, source, {row * p.middle + from, 1, length, length}, tile, row, from,
                         job.hints(p.middle));
  }
};

}  // namespace

void run_rows(const Job& job) { SpanSchedule(job, job.p.middle, Rows{job}).run(); }

}  // namespace normonnx::cpu
