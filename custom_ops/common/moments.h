// Mean and spread of a set of values, in a form that merges without cancellation.
#pragma once

#include "common/problem.h"

namespace normonnx {

// Uncentred norms keep `mean` at 0, so that `m2` is their sum of squares. `Moments{}` is the empty
// set. There are no default member values, so that CUDA can hold it in shared memory.
template <class Real>
struct Moments {
  Real count;
  Real mean;
  Real m2;  // The sum of squared distances from the mean.
};

// From the sums of (x - pivot) and of its square. Accurate where the pivot is near the mean.
template <class Real>
NORMONNX_INLINE Moments<Real> moments_about(Real pivot, Real count, Real sum, Real squares) {
  const Real offset = sum / count;
  const Real m2 = squares - offset * sum;
  return {count, pivot + offset, m2 < 0 ? Real(0) : m2};
}

// The pairwise update of Chan, Golub and LeVeque.
template <class Real>
NORMONNX_INLINE Moments<Real> merge(const Moments<Real>& a, const Moments<Real>& b) {
  if (a.count == 0) return b;
  if (b.count == 0) return a;
  const Real count = a.count + b.count;
  const Real delta = b.mean - a.mean;
  const Real step = delta * (b.count / count);
  return {count, a.mean + step, a.m2 + b.m2 + delta * step * a.count};
}

}  // namespace normonnx
