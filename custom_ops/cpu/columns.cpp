// Norms whose statistics run across `middle`, vectorized along `inner`.
#include "cpu/job.h"

namespace normonnx::cpu {
namespace {

// A strip of columns is read twice, so it should fit L2.
constexpr int64_t kStripSize = 24576;
// Narrower strips defeat the prefetchers.
constexpr int64_t kMinStripWidth = 256;
// Rows this far apart each cost an address translation, so strips take all they can of them.
constexpr int64_t kLongRow = 4096;
constexpr int64_t kMaxBands = 16;

// Fills one entry of `totals` per column, however many rows there are.
void measure_strip(const Job& job, const Block& strip, Moments<double>* totals) {
  Tile tile;
  std::fill_n(totals, strip.length, Moments<double>{});
  for_ranges(0, strip.count, kMaxColumnHeight, [&](int64_t row, int64_t rows) {
    const Block part{strip.start + row * strip.stride, rows, strip.length, strip.stride};
    job.loops.measure_columns(job.p, part, tile);
    for (int64_t j = 0; j < strip.length; ++j) totals[j] = merge(totals[j], tile.moments(j, rows));
  });
}

Parameter slice_of(const Parameter& parameter, int64_t outer) {
  return {parameter.slice(outer), 1, 1, parameter.slice_size, parameter.stride};
}

void normalize_strip(const Job& job, int64_t outer, int64_t column, int64_t width) {
  const Problem& p = job.p;
  const Block strip{outer * p.middle * p.inner + column, p.middle, width, p.inner};
  Tile tile;
  if (p.middle <= kMaxColumnHeight) {
    job.loops.measure_columns(p, strip, tile);
  } else {
    Moments<double> totals[Tile::kCapacity];
    measure_strip(job, strip, totals);
    for (int64_t j = 0; j < width; ++j) tile.set(j, to_float(unit_map(p, totals[j])));
  }
  job.loops.write_columns(p, strip, tile, slice_of(p.scale, outer), slice_of(p.bias, outer));
}

// Layer, Rms and L2: each column stands alone.
void run_strips(const Job& job) {
  const Problem& p = job.p;
  const int64_t fitting = p.inner >= kLongRow ? Tile::kCapacity : kStripSize / p.middle;
  const int64_t widest = std::clamp(fitting, kMinStripWidth, Tile::kCapacity) & -16;
  // An even number of them, where there are too few samples to balance two threads.
  const int64_t multiple = p.outer == 1 && p.inner >= 128 && p.size() >= 2 * kTaskSize ? 2 : 1;
  const int64_t wanted = multiple * ceil_div(p.inner, multiple * widest);
  const int64_t width = std::min(p.inner, ceil_div(p.inner, wanted * 16) * 16);
  const int64_t strips = ceil_div(p.inner, width);
  const int64_t per_task = how_many(kTaskSize, width * p.middle);
  job.parallel(p.outer * strips, per_task, [&](int64_t first, int64_t count) {
    for (int64_t i = first; i < first + count; ++i) {
      const int64_t column = i % strips * width;
      normalize_strip(job, i / strips, column, std::min(width, p.inner - column));
    }
  });
}

// The norms of (N, S, C). Each sample is cut into bands of rows, which are measured apart.
class ChannelsLast {
 public:
  explicit ChannelsLast(const Problem& p)
      : p_(p),
        band_rows_(std::max({ceil_div(p.middle, kMaxBands), kTaskSize / p.inner, int64_t{128}})),
        bands_(ceil_div(p.middle, band_rows_)),
        batch_(std::min(p.outer,
                        how_many(16 * kTaskSize, std::max<int64_t>(p.middle, 16) * p.inner))) {}

  size_t scratch_bytes() const {
    return batch_ * p_.inner * (bands_ * sizeof(Moments<double>) + sizeof(Affine<float>));
  }

  void run(const Job& job) const {
    auto* const moments = static_cast<Moments<double>*>(job.resources.scratch);
    auto* const maps = reinterpret_cast<Affine<float>*>(moments + batch_ * bands_ * p_.inner);
    for_ranges(0, p_.outer, batch_, [&](int64_t sample, int64_t samples) {
      if (takes_statistics()) {
        for_bands(job, sample, samples, [&](int64_t band, int64_t column, const Block& block) {
          measure_strip(job, block, moments + band * p_.inner + column);
        });
      }
      const int64_t per_task = how_many(kTaskSize / 16, p_.inner);
      job.parallel(samples, per_task, [&](int64_t first, int64_t count) {
        for (int64_t i = first; i < first + count; ++i) {
          combine(sample + i, moments + i * bands_ * p_.inner, maps + i * p_.inner);
        }
      });
      for_bands(job, sample, samples, [&](int64_t band, int64_t column, const Block& block) {
        const Affine<float>* const own = maps + band / bands_ * p_.inner + column;
        Tile tile;
        for (int64_t j = 0; j < block.length; ++j) tile.set(j, own[j]);
        job.loops.write_columns(p_, block, tile, {}, {});
      });
    });
  }

 private:
  bool takes_statistics() const { return p_.norm != Norm::Batch && p_.norm != Norm::MeanOnly; }

  // Calls visit(band, column, block) for each strip of each band, numbered from `sample` on.
  template <class Visit>
  void for_bands(const Job& job, int64_t sample, int64_t samples, Visit visit) const {
    const int64_t strips = ceil_div(p_.inner, Tile::kCapacity);
    const int64_t size = std::min(band_rows_, p_.middle) * std::min(Tile::kCapacity, p_.inner);
    job.parallel(
        samples * bands_ * strips, how_many(kTaskSize, size), [&](int64_t first, int64_t count) {
          for (int64_t i = first; i < first + count; ++i) {
            const int64_t band = i / strips, column = i % strips * Tile::kCapacity;
            const int64_t row = band % bands_ * band_rows_;
            const int64_t start = ((sample + band / bands_) * p_.middle + row) * p_.inner + column;
            visit(band, column,
                  Block{start, std::min(band_rows_, p_.middle - row),
                        std::min(Tile::kCapacity, p_.inner - column), p_.inner});
          }
        });
  }

  // Merges into the first band channel by channel, because those merges do not wait on each other.
  void combine(int64_t n, Moments<double>* moments, Affine<float>* maps) const {
    for (int64_t band = 1; takes_statistics() && band < bands_; ++band) {
      for (int64_t c = 0; c < p_.inner; ++c)
        moments[c] = merge(moments[c], moments[band * p_.inner + c]);
    }
    const Moments<double> layer =
        p_.has_layer_term() ? merge_layer_terms(p_, moments, p_.inner) : Moments<double>{};
    for_ranges(0, p_.inner, p_.group_size, [&](int64_t first, int64_t count) {
      Moments<double> group{};
      for (int64_t c = first; takes_statistics() && c < first + count; ++c)
        group = merge(group, moments[c]);
      for (int64_t c = first; c < first + count; ++c)
        maps[c] = to_float(channel_affine(p_, n, c, group, layer));
    });
  }

  const Problem& p_;
  const int64_t band_rows_;
  const int64_t bands_;
  const int64_t batch_;  // Samples that are measured before any is written.
};

}  // namespace

size_t columns_scratch_bytes(const Problem& p) {
  return p.is_over_middle() ? 0 : ChannelsLast(p).scratch_bytes();
}

void run_columns(const Job& job) {
  job.p.is_over_middle() ? run_strips(job) : ChannelsLast(job.p).run(job);
}

}  // namespace normonnx::cpu
