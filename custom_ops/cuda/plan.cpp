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
constexpr int kLinePacks = 8;  // The vectors in a cache line.
constexpr int kMinSegmentThreads = 128;
constexpr int kUsualSegmentThreads = 256;
constexpr int kBusyThreads = 512;  // Per multiprocessor: four warps for each scheduler.
// Each has its place in shared memory, which must leave room for X on every device.
constexpr int kMaxTileColumns = 256;
// In a fused tile, each column's thread merges its whole group, one column after another.
constexpr int kMaxFusedGroupColumns = 128;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// The smallest power of two that reaches `wanted`, or else `limit`.
int power_of_two(int64_t wanted, int limit) {
  int power = 1;
  while (power < wanted && power < limit) power *= 2;
  return power;
}

bool spans_outer(const Problem& p) {
  return p.loop == Loop::Planes && (p.norm == Norm::BatchStats || p.norm == Norm::Weight);
}

int pack_width(const Problem& p) {
  const auto aligned = [](const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0;
  };
  const auto loadable = [&](const Parameter& parameter) {
    return p.loop != Loop::Rows || parameter.stride == 0 || aligned(parameter.data);
  };
  const int width = kVectorBytes / static_cast<int>(p.element_bytes());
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
        pack_bytes_(width_ * static_cast<int>(p.element_bytes())),
        chunk_bytes_(std::min<int64_t>(kChunkBytes, device.max_shared_bytes / 4)) {}

  Plan plan() const {
    if (p_.has_stored_statistics()) return chunked(Strategy::ApplyOnly);
    const bool is_columns = p_.loop == Loop::Columns;
    if (!spans_outer(p_) && !p_.has_layer_term()) {
      const std::optional<Plan> fused = is_columns ? fused_columns() : fused_segments();
      if (fused && fits(*fused) && !starves_device(*fused)) return *fused;
    }
    Plan plan = chunked(Strategy::Split);
    plan.combine = combine(is_columns ? p_.outer * p_.inner : plan.pieces, plan.chunks);
    plan.scratch_bytes = Scratch::bytes(plan.combine.cells, plan.chunks);
    return plan;
  }

 private:
  Plan chunked(Strategy strategy) const {
    return p_.loop == Loop::Columns ? chunked_columns(strategy) : chunked_segments(strategy);
  }

  // Eight vectors a thread keep 128 KB in flight on a multiprocessor, and amortize the several
  // hundred instructions of addressing and reductions. A small tensor is done sooner by more
  // threads, but only until every multiprocessor is busy.
  int64_t wanted_packs_per_thread() const {
    const int64_t device_threads = int64_t{device_.multiprocessors} * kBusyThreads;
    const int64_t share = ceil_div(p_.size() / width_, device_threads);
    return width_ > 1 ? std::clamp<int64_t>(share, 2, 8) : std::clamp<int64_t>(share, 8, 16);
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

  // A 16-bit row has four times its own bytes in scale and bias. Once those outgrow L1, L2 would
  // set the pace, so a block takes several rows, which read each line of them at the same time.
  int rows_sharing_parameters() const {
    const int64_t row_bytes = p_.middle * p_.element_bytes();
    const int64_t parameter_bytes = p_.middle * 4 * (p_.scale.stride + p_.bias.stride);
    if (p_.loop != Loop::Rows || parameter_bytes <= 2 * chunk_bytes_) return 1;
    const int64_t room = 2 * chunk_bytes_ * device_.max_cluster_blocks;
    const int64_t most = std::min({parameter_bytes / row_bytes, room / row_bytes,
                                   p_.outer / device_.multiprocessors, int64_t{kMaxClusterTeams}});
    int rows = 1;
    while (2 * rows <= most) rows *= 2;
    return rows;
  }

  // A cluster grows until its blocks have the usual size, and further while the device has room.
  Plan fused_segments() const {
    const int64_t packs = cell_packs() * p_.group_size;
    const int64_t count = p_.size() / width_ / packs;
    const int teams = rows_sharing_parameters();
    int chunks = 1;
    for (; 2 * chunks <= device_.max_cluster_blocks; chunks *= 2) {
      const int64_t bytes = packs * pack_bytes_ / chunks;
      const bool has_idle = count * chunks < 2 * device_.multiprocessors;
      if (bytes < 2 * kMinClusterChunkBytes || (teams * bytes <= chunk_bytes_ && !has_idle)) break;
    }
    Plan plan = segments(Strategy::Fused, packs, chunks, teams);
    plan.cluster_blocks = chunks;
    return plan;
  }

  Plan chunked_segments(Strategy strategy) const {
    return segments(strategy, cell_packs(), ceil_div(cell_packs() * pack_bytes_, chunk_bytes_), 1);
  }

  Plan segments(Strategy strategy, int64_t packs, int64_t chunks, int min_teams) const {
    Plan plan = start(strategy);
    plan.pieces = p_.size() / width_ / packs;
    plan.length = packs;
    plan.chunk_length = chunks == 1 ? packs : round_up(ceil_div(packs, chunks), kLinePacks);
    plan.chunks = ceil_div(packs, plan.chunk_length);
    const int64_t shares = ceil_div(plan.pieces, min_teams) * plan.chunks;
    plan.lanes = threads_for(plan.chunk_length * min_teams, shares) / min_teams;
    plan.lane_bits = __builtin_ctz(plan.lanes);
    plan.threads = std::max(plan.lanes * min_teams, kMinSegmentThreads);
    plan.blocks = ceil_div(plan.pieces, plan.threads / plan.lanes) * plan.chunks;
    reserve_shared(plan, sizeof(SegmentWorkspace), ceil_div(plan.chunk_length, plan.lanes));
    const bool is_block_contiguous = plan.chunks == 1 || plan.threads == plan.lanes;
    plan.loads_by_block = width_ == 1 && is_block_contiguous;
    if (plan.loads_by_block) plan.shared_bytes += kVectorBytes;
    return plan;
  }

  // For one of `shares` equal shares of X. It outgrows the usual size only where a multiprocessor
  // would otherwise lack threads: because few shares fit its shared memory, or there are few.
  // Clusters do not pack evenly, so a quarter is kept spare, lest the last start a second wave.
  int threads_for(int64_t packs, int64_t shares) const {
    const int64_t resident = std::min(device_.max_shared_bytes / (packs * pack_bytes_),
                                      ceil_div(shares + shares / 4, device_.multiprocessors));
    const int filling = kMaxSegmentThreads / power_of_two(resident, kMaxSegmentThreads);
    const int wanted = power_of_two(ceil_div(packs, wanted_packs_per_thread()),
                                    std::max(filling, kUsualSegmentThreads));
    return std::max(wanted, power_of_two(packs, kLinePacks));
  }

  // A cache line across, or more where the rows are too few to occupy a block.
  int64_t wanted_lanes() const {
    const int64_t filling = kMaxColumnThreads / ceil_div(p_.middle, wanted_packs_per_thread());
    const int line = width_ > 1 ? kLinePacks : kWarpLanes;
    return std::clamp<int64_t>(filling / line * line, line, kMaxTileColumns / width_);
  }

  // A tile holds whole groups. It narrows, down to one 32-byte sector, until two blocks fit.
  std::optional<Plan> fused_columns() const {
    if (p_.group_size > kMaxFusedGroupColumns) return std::nullopt;
    const int64_t group_lanes = std::lcm<int64_t>(p_.group_size, width_) / width_;
    for (int64_t wanted = wanted_lanes();; wanted /= 2) {
      const int64_t lanes = std::max(group_lanes, wanted / group_lanes * group_lanes);
      const Plan plan = columns(Strategy::Fused, lanes, p_.middle);
      const bool two_fit = 2 * plan.shared_bytes <= static_cast<size_t>(device_.max_shared_bytes);
      if (two_fit || wanted * pack_bytes_ <= 32) return plan;
    }
  }

  Plan chunked_columns(Strategy strategy) const {
    const int64_t lanes = std::min(wanted_lanes(), p_.inner / width_);
    const int64_t chunks = ceil_div(p_.middle * lanes * pack_bytes_, chunk_bytes_);
    return columns(strategy, lanes, ceil_div(p_.middle, chunks));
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
    reserve_shared(plan, column_workspace_bytes(plan.threads, plan.lanes, width_),
                   ceil_div(chunk_rows, plan.threads / plan.lanes));
    return plan;
  }

  CombinePlan combine(int64_t cells, int64_t chunks) const {
    CombinePlan plan{};
    plan.cells = cells;
    plan.spans_outer = spans_outer(p_);
    plan.members = p_.group_size;
    if (p_.has_layer_term()) plan.members = p_.loop == Loop::Columns ? p_.inner : p_.middle;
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

  // Asynchronous copies are fastest between whole lines.
  void reserve_shared(Plan& plan, int64_t workspace_bytes, int64_t packs_per_thread) const {
    plan.workspace_bytes = round_up(workspace_bytes, kLinePacks * kVectorBytes);
    plan.shared_bytes = plan.workspace_bytes + packs_per_thread * plan.threads * pack_bytes_;
  }

  const Problem& p_;
  const Device& device_;
  const int width_;
  const int pack_bytes_;
  const int64_t chunk_bytes_;
};

}  // namespace

Problem with_best_loop(Problem p) {
  const bool is_matrix = p.loop == Loop::Planes && p.inner == 1;
  // The columns loop has no Snake.
  if (is_matrix && (spans_outer(p) || p.has_stored_statistics()) &&
      p.activation != Activation::Snake) {
    p.loop = Loop::Columns;
    p.inner = p.middle;
    p.middle = p.outer;
    p.outer = 1;
  }
  return p;
}

Plan plan_launch(const Problem& p, const Device& device) { return Planner(p, device).plan(); }

}  // namespace normonnx::cuda
