// The rows and planes loops: statistics over a contiguous segment of X.
#pragma once

#include "cuda/activation.h"
#include "cuda/reduce.h"
#include "cuda/statistics.h"
#include "cuda/strand.h"

namespace normonnx::cuda {

// Where a thread works.
struct SegmentPlace {
  int64_t item;  // The team's chunk, among those of all segments.
  int64_t segment;
  int64_t first;  // The chunk's first pack within its segment.
  int packs;      // Of the chunk. It is 0 for the spare teams of the last block.
  int lane;

  NORMONNX_DEVICE explicit SegmentPlace(const Arguments& a) {
    const Plan& plan = a.plan;
    item = (int64_t{work_index(a)} * block_threads() + thread_index()) >> plan.lane_bits;
    segment = plan.chunks == 1 ? item : item / plan.chunks;
    const int64_t chunk = item - segment * plan.chunks;
    first = chunk * plan.chunk_length;
    packs = segment < plan.pieces ? chunk_length(plan, chunk) : 0;
    lane = thread_index() & (plan.lanes - 1);
  }
};

// Two passes over the staged chunk. The second also corrects the rounding of the first.
template <class T, int kWidth>
NORMONNX_DEVICE Statistics measure_chunk(const Arguments& a, const Strand<T, kWidth>& strand,
                                             int count, SegmentWorkspace& workspace) {
  float pivot = 0;
  if (a.problem.is_centred()) {
    pivot = reduce_team(total(strand.sums()), a.plan.lanes, workspace.sums) / count;
  }
  const auto spreads = strand.spreads(broadcast<kWidth>(pivot));
  const Spread own{total(spreads.sums), total(spreads.squares)};
  return statistics_of(a.problem, pivot, count, reduce_team(own, a.plan.lanes, workspace.spreads));
}

NORMONNX_DEVICE Statistics merge_cluster(const Statistics& own, int blocks,
                                             SegmentWorkspace& workspace) {
  if (thread_index() == 0) workspace.statistics = own;
  sync_cluster();  // Every block has published its statistics.
  const float origin = in_cluster_block(&workspace.statistics, 0)->origin;
  const Statistics part = *in_cluster_block(&workspace.statistics, thread_index() & (blocks - 1));
  sync_cluster();  // No block leaves while another reads its memory.
  return {origin, reduce_lanes(moments_from(origin, part), blocks)};
}

template <class T, int kWidth>
NORMONNX_DEVICE void store_row(const Arguments& a, const Strand<T, kWidth>& strand,
                               const SegmentPlace& place, const Affine<float>& unit) {
  const Problem& p = a.problem;
  const Slice scales(p.scale, place.segment, place.first * kWidth, 1);
  const Slice biases(p.bias, place.segment, place.first * kWidth, 0);
  with_activation<kWidth>(p, [&](auto activate) {
    strand.store([&](int k, const Floats<kWidth>& x) {
      const int index = place.lane + k * a.plan.lanes;
      const Floats<kWidth> scale = scales.pack<kWidth>(index), bias = biases.pack<kWidth>(index);
      return activate(make_pack<float, kWidth>(
          [&](int i) { return apply(unit, x[i]) * scale[i] + bias[i]; }));
    });
  });
}

// The segment starts at `channel` of `sample`, and holds `planes` planes.
template <class T, int kWidth>
NORMONNX_DEVICE void store_planes(const Arguments& a, const Strand<T, kWidth>& strand,
                                  const SegmentPlace& place, const Affine<float>& unit,
                                  int64_t sample, int64_t channel, int64_t planes) {
  const Problem& p = a.problem;
  const Slice scales(p.scale, sample, channel, 1), biases(p.bias, sample, channel, 0);
  // A segment of several planes is on chip, so offsets into it fit 32 bits.
  const unsigned plane_packs = planes == 1 ? ~0u : static_cast<unsigned>(p.inner / kWidth);
  const unsigned first = planes == 1 ? 0 : static_cast<unsigned>(place.first) + place.lane;
  const auto store = [&](auto activate) {
    strand.store([&](int k, const Floats<kWidth>& x) {
      const int plane = (first + k * a.plan.lanes) / plane_packs;
      const Affine<float> map = with_parameters(unit, scales.at(plane), biases.at(plane));
      return activate(make_pack<float, kWidth>([&](int i) { return apply(map, x[i]); }), channel + plane);
    });
  };
  if (p.activation == Activation::Snake) {
    store([&](const Floats<kWidth>& y, int64_t c) {
      return snake(y, p.frequency[c], p.amplitude[c]);
    });
  } else {
    with_activation<kWidth>(p, [&](auto activate) {
      store([&](const Floats<kWidth>& y, int64_t) { return activate(y); });
    });
  }
}

template <class T, int kWidth>
NORMONNX_KERNEL(kMaxSegmentThreads, 1)
void segments_kernel(const Arguments a) {
  const Problem& p = a.problem;
  const Plan& plan = a.plan;
  const SegmentPlace place(a);
  const Strand<T, kWidth> strand(a, place.segment * plan.length + place.first + place.lane,
                                 plan.lanes, (place.packs - place.lane + plan.lanes - 1) >> plan.lane_bits);
  if (p.residual) {
    strand.load_with_residual(a.pass == Pass::Measure ? nullptr : p.sum);
  } else {
    strand.load();
  }

  Statistics statistics{};
  if (a.pass != Pass::Apply) {
    auto& workspace = *reinterpret_cast<SegmentWorkspace*>(shared_memory());
    statistics = measure_chunk(a, strand, place.packs * kWidth, workspace);
    if (plan.cluster_blocks > 1) {
statistics = merge_cluster(statistics, plan.cluster_blocks, workspace);
}
  }
  if (place.packs == 0) return;
  if (a.pass == Pass::Measure) {
    if (place.lane == 0) a.scratch.partials[place.item] = statistics;
    return;
  }

  const auto unit = [&](int64_t channel) {
    if (plan.strategy == Strategy::Split) return a.scratch.units[place.segment];
    if (plan.strategy == Strategy::Fused) return unit_of(p, channel, statistics);
    return unit_affine<float>(p, channel, {}, {});
  };
  if (p.loop == Loop::Rows) return store_row(a, strand, place, unit(0));
  const int64_t planes = plan.strategy == Strategy::Fused ? p.group_size : 1;
  const int64_t sample = place.segment * planes / p.middle;
  const int64_t channel = place.segment * planes - sample * p.middle;
  store_planes(a, strand, place, unit(channel), sample, channel, planes);
}

}  // namespace normonnx::cuda
