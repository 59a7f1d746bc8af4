// Norms of (N, C, S) that end in one map per plane. They differ in where the statistics come from.
#include "cpu/job.h"

namespace normonnx::cpu {
namespace {

// Norms with a layer term measure this many elements before they write them, which the last cache
// holds.
constexpr int64_t kLayerTermBatchSize = 1 << 20;

// Writes `count` whole planes from plane `first` on. Asks map_of(n, c) for each, in order.
template <class MapOf>
void write_planes(const Job& job, int64_t first, int64_t count, MapOf map_of) {
  const Problem& p = job.p;
  int64_t n = first / p.middle, c = first % p.middle;
  Tile tile;
  for_ranges(first, first + count, Tile::kCapacity, [&](int64_t plane, int64_t planes) {
    const int64_t first_channel = c;
    for (int64_t i = 0; i < planes; ++i) {
      tile.set(i, map_of(n, c));
      if (++c == p.middle) c = 0, ++n;
    }
    const Block block{plane * p.inner, planes, p.inner, p.inner};
    job.loops.write_planes(p, block, tile, first_channel, job.traffic);
    job.after(block);
  });
}

// Writes any elements, which may begin and end inside a plane.
template <class MapOf>
void write_elements(const Job& job, int64_t start, int64_t length, MapOf map_of) {
  const Problem& p = job.p;
  for (const int64_t end = start + length; start < end;) {
    const int64_t plane = start / p.inner, whole = (end - start) / p.inner;
    if (whole && start % p.inner == 0) {
      write_planes(job, plane, whole, map_of);
      start += whole * p.inner;
      continue;
    }
    const int64_t part = std::min(end, (plane + 1) * p.inner) - start, c = plane % p.middle;
    Tile tile;
    tile.set(0, map_of(plane / p.middle, c));
    const Block piece{start, 1, part, part};
    job.loops.write_planes(p, piece, tile, c, job.traffic);
    job.after(piece);
    start += part;
  }
}

// Calls found(i, moments) for plane first + i.
template <class Found>
void measure_planes(const Job& job, int64_t first, int64_t count, Found found) {
  const Problem& p = job.p;
  Tile tile;
  for_ranges(0, count, Tile::kCapacity, [&](int64_t done, int64_t planes) {
    const Block block{(first + done) * p.inner, planes, p.inner, p.inner};
    job.before(block);
    job.loops.measure_runs(p, source_of(p), block, tile);
    for (int64_t i = 0; i < planes; ++i) found(done + i, tile.moments(i, p.inner));
  });
}

void run_stored_statistics(const Job& job) {
  job.parallel(job.p.size(), kTaskSize, [&](int64_t start, int64_t length) {
    job.before({start, 1, length, length});
    write_elements(job, start, length,
                   [&](int64_t n, int64_t c) { return channel_affine<float>(job.p, n, c, {}); });
  });
}

// BatchStats and Weight: a task takes a few channels of every sample.
void run_across_samples(const Job& job) {
  const Problem& p = job.p;
  const int64_t contiguous = how_many(1024, p.inner);
  const int64_t per_task =
      std::min(Tile::kCapacity, std::max(contiguous, kTaskSize / (p.outer * p.inner)));
  job.parallel(p.middle, per_task, [&](int64_t first, int64_t count) {
    Moments<double> totals[Tile::kCapacity];
    std::fill_n(totals, count, Moments<double>{});
    for (int64_t n = 0; n < p.outer; ++n) {
      measure_planes(
          job, n * p.middle + first, count,
          [&](int64_t i, const Moments<double>& plane) { totals[i] = merge(totals[i], plane); });
    }
    Tile tile;
    for (int64_t i = 0; i < count; ++i) {
      tile.set(i, to_float(channel_affine(p, 0, first + i, totals[i])));
    }
    for (int64_t n = 0; n < p.outer; ++n) {
      const Block planes{(n * p.middle + first) * p.inner, count, p.inner, p.inner};
      job.loops.write_planes(p, planes, tile, first, job.traffic);
      job.after(planes);
    }
  });
}

int64_t layer_term_batch(const Problem& p) {
  // Each plane has its moments in scratch, so small planes count as larger.
  const int64_t sample = p.middle * std::max<int64_t>(p.inner, 64);
  return std::min(p.outer, how_many(kLayerTermBatchSize, sample));
}

void run_with_layer_term(const Job& job) {
  const Problem& p = job.p;
  const int64_t per_task = how_many(kTaskSize, p.inner), batch = layer_term_batch(p);
  auto* const layers = static_cast<Moments<double>*>(job.resources.scratch);
  auto* const planes = layers + batch;
  for_ranges(0, p.outer, batch, [&](int64_t sample, int64_t samples) {
    const int64_t base = sample * p.middle;
    job.parallel(samples * p.middle, per_task, [&](int64_t first, int64_t count) {
      measure_planes(job, base + first, count,
                     [&](int64_t i, const Moments<double>& plane) { planes[first + i] = plane; });
    });
    for (int64_t n = 0; n < samples; ++n) {
      layers[n] = merge_layer_terms(p, planes + n * p.middle, p.middle);
    }
    job.parallel(samples * p.middle, per_task, [&](int64_t first, int64_t count) {
      write_planes(job, base + first, count, [&](int64_t n, int64_t c) {
        return to_float(
            channel_affine(p, n, c, planes[n * p.middle + c - base], layers[n - sample]));
      });
    });
  });
}

}  // namespace

size_t planes_scratch_bytes(const Problem& p) {
  if (!p.has_layer_term()) return 0;
  return layer_term_batch(p) * (1 + p.middle) * sizeof(Moments<double>);
}

void run_planes(const Job& job) {
  switch (job.p.norm) {
    case Norm::Batch:
    case Norm::MeanOnly:
      return run_stored_statistics(job);
    case Norm::BatchStats:
    case Norm::Weight:
      return run_across_samples(job);
    case Norm::Switchable:
    case Norm::GlobalResponse:
      return run_with_layer_term(job);
    default:
      return run_spans(job);
  }
}

}  // namespace normonnx::cpu
