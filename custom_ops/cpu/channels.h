// The steps of a norm with one map per channel, where the channels are the contiguous axis: the
// channels-last layout and ORT's blocked one. A strip is rows of some neighbouring channels.
#pragma once

#include "cpu/job.h"

namespace normonnx::cpu {

// In elements. What several loops pass over in turn should stay in L1.
constexpr int64_t kHotSize = 4096;

// Merges `width` entries, of `rows` elements each, into `totals`, or starts those with them.
void add_moments(const Tile& tile, int64_t width, int64_t rows, bool is_first,
                 Moments<double>* totals);

// Runs the stage before, and fills one entry of `totals` per column, however many rows there are.
void measure_strip(const Job& job, const Block& strip, Moments<double>* totals);

// Merges `bands` rows of `width` entries into the first.
void merge_bands(Moments<double>* moments, int64_t bands, int64_t width);

// The maps of `count` channels of sample n, from channel `first` on. They are whole groups, or all
// channels where the norm has a layer term.
void map_channels(const Problem& p, int64_t n, int64_t first, int64_t count,
                  const Moments<double>* moments, Affine<float>* maps);

// Applies one map per column, and the stage after.
void write_strip(const Job& job, const Block& strip, const Affine<float>* maps);

}  // namespace normonnx::cpu
