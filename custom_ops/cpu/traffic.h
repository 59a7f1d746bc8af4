// Whether a large output is written through the caches or past them. The size from which streaming
// pays differs between CPUs, and with what else uses the last cache, so both are timed now and
// then. No bit of a result depends on the choice.
#pragma once

#include <chrono>

#include "cpu/loops.h"

namespace normonnx::cpu {

// Lives for one call, and times it.
class TrafficChoice {
 public:
  explicit TrafficChoice(const Problem& p);
  TrafficChoice(const TrafficChoice&) = delete;
  ~TrafficChoice();

  Traffic traffic() const { return traffic_; }

 private:
  Traffic traffic_ = Traffic::Cached;
  int64_t bytes_;
  double* fastest_ = nullptr;  // Null unless this call is a trial.
  std::chrono::steady_clock::time_point start_;
};

}  // namespace normonnx::cpu
