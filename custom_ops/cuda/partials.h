// The middle launch of Split: from the moments of chunks to the map of each cell.
#pragma once

#include "cuda/arguments.h"
#include "cuda/reduce.h"
#include "cuda/statistics.h"

namespace normonnx::cuda {

// The cells that share one statistic.
class Members {
 public:
  NORMONNX_DEVICE Members(const Arguments& a, int64_t statistic) : a_(a), statistic_(statistic) {}

  NORMONNX_DEVICE int64_t cell(int64_t member) const {
    const CombinePlan& plan = a_.plan.combine;
    return plan.spans_outer ? member * plan.statistics + statistic_
                            : statistic_ * plan.members + member;
  }

  NORMONNX_DEVICE Statistics of_cell(int64_t member) const {
    return merge_parts(a_.plan.chunks, [&](int64_t chunk) { return partial(member, chunk); });
  }

  // The terms that merge into the statistic: one per cell for a layer term, or else one per chunk.
  NORMONNX_DEVICE int64_t terms() const {
    return a_.plan.combine.members * (a_.problem.has_layer_term() ? 1 : a_.plan.chunks);
  }

  NORMONNX_DEVICE Moments<float> term(int64_t index, float origin) const {
    if (a_.problem.norm == Norm::GlobalResponse) {
      // The lengths are summed in m2. As means, an infinite one would merge into NaN.
      return {1, 0, layer_term(a_.problem, of_cell(index).moments).mean};
    }
    if (a_.problem.has_layer_term()) {
      return layer_term(a_.problem, moments_from(origin, of_cell(index)));
    }
    return moments_from(origin, partial(index / a_.plan.chunks, index % a_.plan.chunks));
  }

  NORMONNX_DEVICE Statistics partial(int64_t member, int64_t chunk) const {
    return a_.scratch.partials[cell(member) * a_.plan.chunks + chunk];
  }

  NORMONNX_DEVICE Affine<float> unit(int64_t member, const Statistics& merged) const {
    const Problem& p = a_.problem;
    if (p.norm == Norm::Switchable) return switchable_unit_of(p, member, of_cell(member), merged);
    if (p.norm == Norm::GlobalResponse) {
      const Moments<float> lengths{1, merged.moments.m2 / merged.moments.count, 0};
      // Its parameters are no scale and shift of a unit, so they go in here.
      return channel_affine(p, statistic_, member, of_cell(member).moments, lengths);
    }
    // BatchInstance is the one norm here that reads the channel, and its cells are planes.
    return unit_of(p, cell(member) % p.middle, merged);
  }

 private:
  const Arguments& a_;
  const int64_t statistic_;
};

NORMONNX_KERNEL(kCombineThreads, 1) void combine_kernel(const Arguments a) {
  const CombinePlan& plan = a.plan.combine;
  const int lane = thread_index() % plan.team;
  const int64_t statistic =
      int64_t{block_index()} * (kCombineThreads / plan.team) + thread_index() / plan.team;
  const bool is_spare = statistic >= plan.statistics;
  const Members members(a, statistic);

  const float origin = is_spare ? 0 : members.partial(0, 0).origin;
  Moments<float> merged{};
  for (int64_t i = lane; i < members.terms() && !is_spare; i += plan.team) {
    merged = normonnx::merge(merged, members.term(i, origin));
  }
  auto& workspace = *reinterpret_cast<CombineWorkspace*>(shared_memory());
  merged = reduce_team(merged, plan.team, workspace.moments);

  for (int64_t member = lane; member < plan.members && !is_spare; member += plan.team) {
    a.scratch.units[members.cell(member)] = members.unit(member, {origin, merged});
  }
}

}  // namespace normonnx::cuda
