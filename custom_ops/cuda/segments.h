// The rows and planes loops: statistics over a contiguous segment of X.
#pragma once

#include "cuda/activation.h"
#include "cuda/block_load.h"
#include "cuda/reduce.h"
#include "cuda/staged_packs.h"
#include "cuda/statistics.h"

namespace normonnx::cuda {

// One chunk of one segment, as a thread of its team sees it. The teams of a block take the same
// chunk of neighbouring segments, and the blocks of a cluster take the chunks of the same ones.
template <class T, int kWidth, Loop kLoop>
class SegmentChunk {
 public:
  using Values = Floats<kWidth>;

  NORMONNX_DEVICE explicit SegmentChunk(const Arguments& a) : a_(a), p_(a.problem), plan_(a.plan) {
    const unsigned chunks = plan_.chunks, work = work_index(a);  // At most the number of blocks.
    team_ = thread_index() >> plan_.lane_bits;
    lane_ = thread_index() & (plan_.lanes - 1);
    segment_ = int64_t{work / chunks} * (block_threads() >> plan_.lane_bits) + team_;
    chunk_ = work % chunks;
    packs_ = segment_ < plan_.pieces ? chunk_length(plan_, chunk_) : 0;
  }

  NORMONNX_DEVICE void run() const {
    if (plan_.cluster_blocks > 1) arrive_in_cluster();
    StagedPacks<T, kWidth> staged(a_, segment_ * plan_.length + first_pack() + lane_, plan_.lanes,
                                  (packs_ - lane_ + plan_.lanes - 1) >> plan_.lane_bits);
    if (kWidth == 1 && plan_.loads_by_block) {
      staged.take_loaded(load_whole_block());
    } else {
      staged.start_load();
    }
    if (kLoop == Loop::Rows && p_.residual) {
      staged.finish_load_with_residual(a_.pass == Pass::Measure ? nullptr : p_.sum);
    } else {
      staged.finish_load();
    }
    Statistics statistics{};
    if (a_.pass != Pass::Apply) statistics = measure(staged);
    if (plan_.cluster_blocks > 1) statistics = merge_cluster(statistics);
    // Only now, because the spare teams of the last block must reach its barriers too.
    if (packs_ == 0) return;
    if (a_.pass == Pass::Measure) {
      if (lane_ == 0) a_.scratch.partials[segment_ * plan_.chunks + chunk_] = statistics;
    } else if constexpr (kLoop == Loop::Rows) {
      store_row(staged, statistics);
    } else {
      store_planes(staged, statistics);
    }
  }

 private:
  NORMONNX_DEVICE int64_t first_pack() const { return chunk_ * plan_.chunk_length; }

  // Returns where this thread's first element is staged.
  NORMONNX_DEVICE T* load_whole_block() const {
    const int64_t first_segment = segment_ - team_, rest = plan_.pieces - first_segment;
    const int teams = block_threads() >> plan_.lane_bits, length = chunk_length(plan_, chunk_);
    const int segments = rest < teams ? static_cast<int>(rest) : teams;
    T* staged =
        load_by_block<T>(a_, first_segment * plan_.length + first_pack(), segments * length);
    return staged + team_ * length + lane_;
  }

  NORMONNX_DEVICE SegmentWorkspace& workspace() const {
    return *reinterpret_cast<SegmentWorkspace*>(shared_memory());
  }

  // Two passes over the staged chunk. The second also corrects the rounding of the first.
  NORMONNX_DEVICE Statistics measure(const StagedPacks<T, kWidth>& staged) const {
    const int count = packs_ * kWidth;
    float pivot = 0;
    if (p_.is_centred()) {
      pivot = reduce_team(total(staged.sums()), plan_.lanes, workspace().sums) / count;
    }
    const auto centred_sums = staged.centred_sums(broadcast<kWidth>(pivot));
    const CentredSums own{total(centred_sums.sums), total(centred_sums.squares)};
    return statistics_of(p_, pivot, count, reduce_team(own, plan_.lanes, workspace().centred_sums));
  }

  // Each block writes its statistics to all the others. If it read theirs instead, a second fenced
  // barrier would have to keep them from leaving.
  NORMONNX_DEVICE Statistics merge_cluster(const Statistics& own) const {
    Statistics* parts = workspace().chunk_statistics[team_];
    await_cluster();  // Every block has started, so its shared memory exists.
    if (lane_ < plan_.cluster_blocks) *in_cluster_block(&parts[chunk_], lane_) = own;
    sync_cluster();  // The statistics are written.
    const float origin = parts[0].origin;
    const Moments<float> part = moments_from(origin, parts[lane_ & (plan_.cluster_blocks - 1)]);
    return {origin, reduce_lanes(part, plan_.cluster_blocks)};
  }

  NORMONNX_DEVICE void store_row(const StagedPacks<T, kWidth>& staged,
                                 const Statistics& own) const {
    const Affine<float> unit = cell_unit(a_, segment_, 0, [&] { return own; });
    const Slice scales(p_.scale, segment_, first_pack() * kWidth, 1);
    const Slice biases(p_.bias, segment_, first_pack() * kWidth, 0);
    Values scale = broadcast<kWidth>(scales.at(0)), bias = broadcast<kWidth>(biases.at(0));
    with_activation<kWidth>(p_, [&](auto activate) {
      staged.store(0, staged.count(), [&](int k, const Values& x) {
        scales.load_if_varying(lane_ + k * plan_.lanes, scale);
        biases.load_if_varying(lane_ + k * plan_.lanes, bias);
        return activate(make_pack<float, kWidth>(
            [&](int i) { return apply(unit, x[i]) * scale[i] + bias[i]; }));
      });
    });
  }

  NORMONNX_DEVICE void store_planes(const StagedPacks<T, kWidth>& staged,
                                    const Statistics& own) const {
    const int64_t planes = a_.pass == Pass::Fused ? p_.group_size : 1;
    const int64_t sample = segment_ * planes / p_.middle;
    const int64_t channel = segment_ * planes - sample * p_.middle;
    const Affine<float> unit = cell_unit(a_, segment_, channel, [&] { return own; });
    const Slice scales(p_.scale, sample, channel, 1), biases(p_.bias, sample, channel, 0);
    // A segment of several planes is on chip, so offsets into it fit 32 bits.
    const unsigned plane_packs = planes == 1 ? ~0u : static_cast<unsigned>(p_.inner / kWidth);
    const unsigned first = planes == 1 ? 0 : static_cast<unsigned>(first_pack()) + lane_;

    // activation_of(channel) gives the function of a pack.
    const auto store = [&](auto activation_of) {
      NORMONNX_NO_UNROLL
      for (int k = 0, end = 0; k < staged.count(); k = end) {
        const unsigned plane = (first + k * plan_.lanes) / plane_packs;
        const unsigned last = ((plane + 1) * plane_packs - 1 - first) >> plan_.lane_bits;
        end = last < static_cast<unsigned>(staged.count()) ? last + 1 : staged.count();
        const Affine<float> map = with_parameters(unit, scales.at(plane), biases.at(plane));
        const auto activate = activation_of(channel + plane);
        staged.store(k, end, [&](int, const Values& x) {
          return activate(make_pack<float, kWidth>([&](int i) { return apply(map, x[i]); }));
        });
      }
    };
    if (p_.activation == Activation::Snake) {
      store([&](int64_t c) { return Snake(p_.frequency[c], p_.amplitude[c]); });
    } else {
      with_activation<kWidth>(p_, [&](auto activate) { store([&](int64_t) { return activate; }); });
    }
  }

  const Arguments& a_;
  const Problem& p_;
  const Plan& plan_;
  int64_t segment_;
  unsigned chunk_;
  int packs_;  // Of the chunk. It is 0 for a spare team.
  int team_, lane_;
};

template <class T, int kWidth, Loop kLoop>
NORMONNX_KERNEL(kMaxSegmentThreads, 1)
void segments_kernel(const Arguments a) {
  SegmentChunk<T, kWidth, kLoop>(a).run();
}

}  // namespace normonnx::cuda
