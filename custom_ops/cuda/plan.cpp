// The thresholds follow from the hardware's sizes and from published kernels. None has been tuned
// on a GPU.
#include "cuda/plan.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "cuda/workspace.h"

namespace normonnx::cuda {
namespace {

// A block of this size leaves room for several on a multiprocessor, so that one loads while
// another stores, and leaves L1 for the parameters.
constexpr int64_t kChunkBytes = 32 * 1024;
// Below this, spreading a segment over more blocks costs more in barriers than it gains.
constexpr int64_t kMinClusterChunkBytes = 8 * 1024;
constexpr int kMaxClusterBlocks = 8;  // The largest size that every device with clusters takes.
constexpr int kLinePacks = 8;         // The vectors in a cache line.
constexpr int kMinSegmentThreads = 128;
constexpr int kUsualSegmentThreads = 256;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// The smallest power of two that reaches `wanted`, or else `limit`.
int power_of_two(int64_t wanted, int limit) {
  int power = 1;
  while (power < wanted && power < limit) power *= 2;
  return power;
}

int element_bytes(const Problem& p) { return p.dtype == DType::Float32 ? 4 : 2; }

int pack_width(const Problem& p) {
  const auto aligned = [](const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0;
  };
  const auto loadable = [&](const Parameter& parameter) {
    return p.loop != Loop::Rows || parameter.stride == 0 || aligned(parameter.data);
  };
  const int width = kVectorBytes / element_bytes(p);
  const bool fits = (p.loop == Loop::Rows ? p.middle : p.inner) % width == 0 && aligned(p.x) &&
                    aligned(p.y) && aligned(p.residual) && aligned(p.sum) && loadable(p.scale) &&
                    loadable(p.bias);
  return fits ? width : 1;
}

class Planner {
 public:
  Planner(const Problem& p, const Device& device)
      : p_(p),
        device_(device),
        width_(pack_width(p)),
        pack_bytes_(width_ * element_bytes(p)),
        chunk_bytes_(std::min<int64_t>(kChunkBytes, device.max_shared_bytes / 4)) {}

  Plan plan() const {
    if (p_.norm == Norm::Batch || p_.norm == Norm::MeanOnly) {
      return chunked_segments(Strategy::ApplyOnly);
    }
    const bool is_columns = p_.loop == Loop::Columns;
    if (!spans_outer() && p_.norm != Norm::Switchable) {
      const std::optional<Plan> fused = is_columns ? fused_columns() : fused_segments();
      if (fused && fits(*fused) && !starves_device(*fused)) return *fused;
    }
    Plan plan = is_columns ? chunked_columns() : chunked_segments(Strategy::Split);
    plan.combine = combine(is_columns ? p_.outer * p_.inner : plan.pieces, plan.chunks);
    plan.scratch_bytes = Scratch::bytes(plan.combine.cells, plan.chunks);
    return plan;
  }

 private:
  // Enough to keep memory busy, and to amortize a thread's addressing and reductions. A vector of
  // 16-bit elements leaves fewer instructions to spare, so a thread takes more once the device is full.
  int wanted_packs_per_thread() const {
    const int64_t device_threads = int64_t{device_.multiprocessors} * kMaxSegmentThreads;
    const bool is_dense = element_bytes(p_) == 2 && p_.size() / width_ >= 8 * device_threads;
    return width_ == 1 || is_dense ? 8 : 4;
  }

  bool spans_outer() const {
    return p_.loop == Loop::Planes && (p_.norm == Norm::BatchStats || p_.norm == Norm::Weight);
  }

  bool fits(const Plan& plan) const {
    return plan.shared_bytes <= static_cast<size_t>(device_.max_shared_bytes);
  }

  // A few large blocks take longer than two more launches and a second read from L2.
  bool starves_device(const Plan& plan) const {
    const auto staged_bytes = static_cast<int64_t>(plan.shared_bytes - plan.workspace_bytes);
    return plan.blocks < device_.multiprocessors / 2 && staged_bytes > 2 * chunk_bytes_;
  }

  int64_t cell_packs() const { return (p_.loop == Loop::Rows ? p_.middle : p_.inner) / width_; }

  Plan fused_segments() const {
    const int64_t packs = cell_packs() * p_.group_size;
    const int64_t count = p_.size() / width_ / packs;
    int chunks = 1;
    for (; device_.has_clusters && chunks < kMaxClusterBlocks; chunks *= 2) {
      const int64_t bytes = packs * pack_bytes_ / chunks;
      const bool has_idle = count * chunks < 2 * device_.multiprocessors;
      if (bytes < 2 * kMinClusterChunkBytes || (bytes <= 2 * chunk_bytes_ && !has_idle)) break;
    }
    Plan plan = segments(Strategy::Fused, packs, chunks);
    plan.cluster_blocks = chunks;
    return plan;
  }

  Plan chunked_segments(Strategy strategy) const {
    return segments(strategy, cell_packs(), ceil_div(cell_packs() * pack_bytes_, chunk_bytes_));
  }

  Plan segments(Strategy strategy, int64_t packs, int64_t chunks) const {
    Plan plan = start(strategy);
    plan.pieces = p_.size() / width_ / packs;
    plan.length = packs;
    plan.chunk_length = chunks == 1 ? packs : round_up(ceil_div(packs, chunks), kLinePacks);
    plan.chunks = ceil_div(packs, plan.chunk_length);
    plan.lanes = team_threads(plan.chunk_length, plan.pieces * plan.chunks);
    plan.lane_bits = __builtin_ctz(plan.lanes);
    plan.threads = std::max(plan.lanes, kMinSegmentThreads);
    plan.blocks = ceil_div(plan.pieces * plan.chunks, plan.threads / plan.lanes);
    plan.workspace_bytes = sizeof(SegmentWorkspace);
    reserve_stage(plan, ceil_div(plan.chunk_length, plan.lanes));
    return plan;
  }

  int team_threads(int64_t packs, int64_t teams) const {
    // Teams outgrow the usual size only where a multiprocessor would otherwise lack threads:
    // because few teams fit its shared memory, or because there are few teams.
    const int64_t resident = std::min(device_.max_shared_bytes / (packs * pack_bytes_),
                                      ceil_div(teams, device_.multiprocessors));
    const int filling = power_of_two(kMaxSegmentThreads / std::max<int64_t>(resident, 1),
                                     kMaxSegmentThreads);
    const int wanted = power_of_two(ceil_div(packs, wanted_packs_per_thread()),
                                    std::max(filling, kUsualSegmentThreads));
    return std::max(wanted, power_of_two(packs, kLinePacks));
  }

  // A cache line across, or more where the rows are too few to occupy a block.
  int64_t wanted_lanes() const {
    const int64_t filling = kMaxColumnThreads / ceil_div(p_.middle, wanted_packs_per_thread());
    const int line = width_ > 1 ? kLinePacks : kWarpLanes;
    return std::max<int64_t>(line, filling / line * line);
  }

  // A tile holds whole groups. It narrows, down to one 32-byte sector, until two blocks fit.
  std::optional<Plan> fused_columns() const {
    const int64_t group_lanes = std::lcm<int64_t>(p_.group_size, width_) / width_;
    if (group_lanes > kMaxColumnThreads) return std::nullopt;
    for (int64_t wanted = wanted_lanes();; wanted /= 2) {
      const int64_t lanes = std::max(group_lanes, wanted / group_lanes * group_lanes);
      const Plan plan = columns(Strategy::Fused, lanes, p_.middle);
      const bool two_fit = 2 * plan.shared_bytes <= static_cast<size_t>(device_.max_shared_bytes);
      if (two_fit || wanted * pack_bytes_ <= 32) return plan;
    }
  }

  Plan chunked_columns() const {
    const int64_t lanes = std::min(wanted_lanes(), p_.inner / width_);
    const int64_t chunks = ceil_div(p_.middle * lanes * pack_bytes_, chunk_bytes_);
    return columns(Strategy::Split, lanes, ceil_div(p_.middle, chunks));
  }

  Plan columns(Strategy strategy, int64_t lanes, int64_t chunk_rows) const {
    Plan plan = start(strategy);
    plan.lanes = static_cast<int>(std::min(lanes, p_.inner / width_));
    plan.pieces = ceil_div(p_.inner / width_, plan.lanes);
    plan.length = p_.middle;
    plan.chunk_length = chunk_rows;
    plan.chunks = ceil_div(p_.middle, chunk_rows);
    const int64_t wanted = plan.lanes * ceil_div(chunk_rows, wanted_packs_per_thread());
    plan.threads =
        static_cast<int>(std::min<int64_t>(round_up(wanted, kWarpLanes), kMaxColumnThreads));
    plan.blocks = p_.outer * plan.pieces * plan.chunks;
    plan.workspace_bytes = column_workspace_bytes(plan.threads, plan.lanes, width_);
    reserve_stage(plan, ceil_div(chunk_rows, plan.threads / plan.lanes));
    return plan;
  }

  CombinePlan combine(int64_t cells, int64_t chunks) const {
    CombinePlan plan{};
    plan.cells = cells;
    plan.spans_outer = spans_outer();
    plan.members = p_.norm == Norm::Switchable ? p_.middle : p_.group_size;
    if (plan.spans_outer) plan.members = p_.outer;
    plan.statistics = cells / plan.members;
    plan.team = power_of_two(plan.members * chunks, kCombineThreads);
    plan.blocks = ceil_div(plan.statistics, kCombineThreads / plan.team);
    return plan;
  }

  Plan start(Strategy strategy) const {
    Plan plan{};
    plan.strategy = strategy;
    plan.width = width_;
    plan.cluster_blocks = 1;
    return plan;
  }

  void reserve_stage(Plan& plan, int64_t packs_per_thread) const {
    plan.shared_bytes = plan.workspace_bytes + packs_per_thread * plan.threads * pack_bytes_;
  }

  const Problem& p_;
  const Device& device_;
  const int width_;
  const int pack_bytes_;
  const int64_t chunk_bytes_;
};

}  // namespace

Plan plan_launch(const Problem& p, const Device& device) { return Planner(p, device).plan(); }

}  // namespace normonnx::cuda
