// How a problem is cut into blocks and threads: a pure function of the problem and the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/problem.h"

namespace normonnx::cuda {

constexpr int kWarpLanes = 32;
constexpr int kVectorBytes = 16;
constexpr int kMaxSegmentThreads = 1024;
constexpr int kMaxColumnThreads = 256;
constexpr int kCombineThreads = 256;
constexpr int kMaxClusterBlocks = 8;  // The largest portable size.
constexpr int kMaxClusterTeams = 4;   // Per block.

struct Device {
  int multiprocessors;
  int default_shared_bytes;  // What a block may use without asking.
  int max_shared_bytes;
  int max_cluster_blocks;  // At most kMaxClusterBlocks, and 1 where there are no clusters.
};

enum class Strategy {
  Fused,      // One launch takes the statistics and writes Y. X is read once.
  Split,      // Three launches: measure, combine, apply. X is read twice.
  ApplyOnly,  // One launch, for norms with stored statistics.
};

// The combine launch of Split. A cell is a row, a plane, or one column of one outer index. Each
// statistic merges the chunks of `members` cells.
struct CombinePlan {
  int64_t cells;
  int64_t statistics;
  int64_t members;
  bool spans_outer;  // Members are `statistics` cells apart, and not neighbours.
  int team;          // Threads per statistic.
  int64_t blocks;
};

// A pack is `width` neighbouring elements, moved by one instruction.
//
// Rows and Planes are cut into contiguous segments: rows, whole groups where Fused, or planes. A
// team of `lanes` threads takes one chunk of one segment, and a block holds one team or several.
//
// Columns are cut into tiles that are `lanes` packs wide. A block takes one chunk of a tile's rows.
struct Plan {
  Strategy strategy;
  int width;
  int lanes;
  int lane_bits;  // For segments, where lanes is 1 << lane_bits.
  int threads;
  int cluster_blocks;
  bool loads_by_block;  // See block_load.h.
  int64_t blocks;

  int64_t pieces;        // Segments in all, or tiles per outer index.
  int64_t length;        // Of a piece: packs of a segment, or rows of a tile.
  int64_t chunks;        // Per piece.
  int64_t chunk_length;  // The last chunk may be shorter, but is not empty.

  size_t workspace_bytes;  // Shared memory starts with this, and the staged packs follow.
  size_t shared_bytes;
  size_t scratch_bytes;
  CombinePlan combine;
};

// Planes of one element whose statistics go across the batch are the columns of a matrix. Seen so,
// they are read in vectors and need little scratch. Every other problem is returned as it is.
Problem with_best_loop(Problem p);

// Of the problem's pointers it reads only the alignment.
Plan plan_launch(const Problem& p, const Device& device);

}  // namespace normonnx::cuda
