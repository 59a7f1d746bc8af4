// Each norm's step from moments to the map that is applied to the elements.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/moments.h"
#include "common/problem.h"

namespace normonnx {

// y = (x - centre) * scale + shift. Folding the centre into the shift would lose the digits of
// data whose mean is far from zero.
template <class Real>
struct Affine {
  Real centre;
  Real scale;
  Real shift;
};

template <class Real>
NORMONNX_INLINE Real variance(const Problem& p, const Moments<Real>& moments) {
  return moments.m2 / (moments.count - Real(p.correction));
}

// NaN passes through.
template <class Real>
NORMONNX_INLINE Real at_least(Real value, Real floor) {
  if constexpr (std::is_floating_point_v<Real>) {
    return value < floor ? floor : value;
  } else {
    return select(value < floor, floor, value);
  }
}

template <class Real>
NORMONNX_INLINE Real inverse_deviation(const Problem& p, Real var) {
  using std::sqrt;  // Found by argument where Real is a SIMD type.
  return Real(1) / (at_least<Real>(sqrt(var + Real(p.epsilon)), p.floor) + Real(p.offset));
}

// What multiplies x - mean before the scale: the whole combine step of Layer, Rms, L2 and Weight.
template <class Real>
NORMONNX_INLINE Real normalizer(const Problem& p, const Moments<Real>& moments) {
  return inverse_deviation(p, p.divides_by_length() ? moments.m2 : variance(p, moments));
}

// Merged over a sample's planes, these terms give the `layer` argument of channel_affine.
template <class Real>
NORMONNX_INLINE Moments<Real> layer_term(const Problem& p, const Moments<Real>& plane) {
  using std::sqrt;
  if (p.norm == Norm::GlobalResponse) return {Real(1), sqrt(plane.m2), Real(0)};
  return {Real(1), plane.mean, variance(p, plane)};
}

template <class Real>
NORMONNX_INLINE Real mix(const float* weights, Real instance, Real layer, Real batch) {
  return Real(weights[0]) * instance + Real(weights[1]) * layer + Real(weights[2]) * batch;
}

// The map of channel c before its scale and bias.
template <class Real>
NORMONNX_INLINE Affine<Real> unit_affine(const Problem& p, int64_t c, const Moments<Real>& own,
                                         const Moments<Real>& layer) {
  switch (p.norm) {
    case Norm::Batch:
      return {Real(p.mean[c]), inverse_deviation(p, Real(p.var[c])), Real(0)};
    case Norm::MeanOnly:
      return {Real(p.mean[c]), Real(1), Real(0)};
    case Norm::BatchInstance: {
      const Real gate = p.gate[c];
      const Real batch = gate * inverse_deviation(p, Real(p.var[c]));
      return {own.mean, batch + (1 - gate) * normalizer(p, own), batch * (own.mean - p.mean[c])};
    }
    case Norm::Switchable: {
      const Real var = mix<Real>(p.var_weights, variance(p, own), layer.m2 / layer.count, p.var[c]);
      return {mix<Real>(p.mean_weights, own.mean, layer.mean, p.mean[c]), inverse_deviation(p, var),
              Real(0)};
    }
    default:
      return {own.mean, normalizer(p, own), Real(0)};
  }
}

template <class Real>
NORMONNX_INLINE Affine<Real> with_parameters(const Affine<Real>& unit, Real scale, Real bias) {
  return {unit.centre, unit.scale * scale, unit.shift * scale + bias};
}

// The map of channel c of sample n, for Planes and for Columns as (N, S, C). `own` holds the
// moments over whatever `Norm` says that this norm reduces. `layer` is read where the norm has a
// layer term.
template <class Real>
NORMONNX_INLINE Affine<Real> channel_affine(const Problem& p, int64_t n, int64_t c,
                                            const Moments<Real>& own,
                                            const Moments<Real>& layer = {}) {
  if (p.norm == Norm::GlobalResponse) {
    const Real response = layer_term(p, own).mean / (layer.mean + Real(p.epsilon));
    return {Real(0), p.scale.at(n, c) * response + 1, Real(p.bias.at(n, c))};
  }
  return with_parameters<Real>(unit_affine(p, c, own, layer), p.scale.data ? p.scale.at(n, c) : 1,
                               p.bias.data ? p.bias.at(n, c) : 0);
}

}  // namespace normonnx
