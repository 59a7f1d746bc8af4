// Norms whose statistics run across `middle`, vectorized along `inner`.
#include "cpu/channels.h"

namespace normonnx::cpu {
namespace {

// A strip of columns is read twice, so it should fit L2.
constexpr int64_t kStripSize = 24576;
// Narrower strips defeat the prefetchers.
constexpr int64_t kMinStripWidth = 256;
// Rows this far apart each cost an address translation, so strips take all they can of them.
constexpr int64_t kLongRow = 4096;
constexpr int64_t kMaxBands = 16;

void normalize_strip(const Job& job, int64_t outer, int64_t column, int64_t width) {
  const Problem& p = job.p;
  const Block strip{outer * p.middle * p.inner + column, p.middle, width, p.inner};
  Tile tile;
  if (p.middle <= kMaxColumnHeight) {
    job.before(strip);
    job.loops.measure_columns(p, strip, tile);
  } else {
    Moments<double> totals[Tile::kCapacity];
    measure_strip(job, strip, totals);
    for (int64_t j = 0; j < width; ++j) tile.set(j, to_float(unit_map(p, totals[j])));
  }
  job.loops.write_columns(p, strip, tile, p.scale.of(outer), p.bias.of(outer));
  job.after(strip);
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
      if (!p_.has_stored_statistics()) {
        for_bands(job, sample, samples, [&](int64_t band, int64_t column, const Block& block) {
          measure_strip(job, block, moments + band * p_.inner + column);
        });
      }
      const int64_t per_task = how_many(kTaskSize / 16, p_.inner);
      job.parallel(samples, per_task, [&](int64_t first, int64_t count) {
        for (int64_t i = first; i < first + count; ++i) {
          Moments<double>* const own = moments + i * bands_ * p_.inner;
          if (!p_.has_stored_statistics()) merge_bands(own, bands_, p_.inner);
          map_channels(p_, sample + i, 0, p_.inner, own, maps + i * p_.inner);
        }
      });
      for_bands(job, sample, samples, [&](int64_t band, int64_t column, const Block& block) {
        if (p_.has_stored_statistics()) job.before(block);
        write_strip(job, block, maps + band / bands_ * p_.inner + column);
      });
    });
  }

 private:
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
