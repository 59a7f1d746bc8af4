#include "cpu/traffic.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace normonnx::cpu {
namespace {

// A smaller output is worth keeping in the caches for the op that reads it.
constexpr int64_t kMinStreamedBytes = 5 << 20;
// The choice before any trial. It is where streaming began to pay on a Zen 3.
constexpr int64_t kLikelyStreamedBytes = 14 << 20;
// Each partial vector is an ordinary store, which stalls the streamed ones around it.
constexpr int64_t kMinStreamedOddRun = 2048;
// The next op reads a streamed output from memory, so streaming must win by more than noise.
constexpr double kStreamingHandicap = 1.05;
// In calls. The first of a trial finds the caches as the other choice left them.
constexpr int kTrial = 3, kPeriod = 128;

bool can_stream(const Problem& p) {
  if (p.loop == Loop::Columns || p.is_blocked() || p.has_stage_after()) return false;
  if (p.y == source_of(p) || reinterpret_cast<uintptr_t>(p.y) % 16 != 0) return false;
  const int64_t run = p.loop == Loop::Rows ? p.middle : p.inner;
  return run % 16 == 0 || run >= kMinStreamedOddRun;
}

// Calls of one op whose sizes are within a fifth of each other.
using Kind = std::tuple<int, Norm, Activation, DType>;

struct History {
  Kind kind;
  Traffic chosen;
  int calls;                // Since the period began.
  double cached, streamed;  // The fewest seconds per byte in this period's trials.
};

History& history_of(const Problem& p, int64_t bytes) {
  constexpr size_t kRemembered = 16;
  thread_local History histories[kRemembered];
  thread_local size_t oldest = 0;
  const Kind kind{static_cast<int>(4 * std::log2(bytes)), p.norm, p.activation, p.dtype};
  for (History& history : histories) {
    if (history.kind == kind) return history;
  }
  const Traffic likely = bytes >= kLikelyStreamedBytes ? Traffic::Streamed : Traffic::Cached;
  return histories[oldest++ % kRemembered] = {kind, likely, 0, 0, 0};
}

Traffic other_than(Traffic traffic) {
  return traffic == Traffic::Cached ? Traffic::Streamed : Traffic::Cached;
}

}  // namespace

// A period begins with a trial of the present choice, and then one of the other.
TrafficChoice::TrafficChoice(const Problem& p) : bytes_(p.size() * p.element_bytes()) {
  if (bytes_ < kMinStreamedBytes || !can_stream(p)) return;
  History& history = history_of(p, bytes_);
  const int call = history.calls;
  history.calls = (call + 1) % kPeriod;
  if (call == 0) history.cached = history.streamed = INFINITY;
  if (call == 2 * kTrial) {
    const bool streaming_won = history.streamed * kStreamingHandicap < history.cached;
    history.chosen = streaming_won ? Traffic::Streamed : Traffic::Cached;
  }
  traffic_ = history.chosen;
  if (call >= 2 * kTrial) return;
  if (call >= kTrial) traffic_ = other_than(history.chosen);
  fastest_ = traffic_ == Traffic::Streamed ? &history.streamed : &history.cached;
  start_ = std::chrono::steady_clock::now();
}

TrafficChoice::~TrafficChoice() {
  if (!fastest_) return;
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start_;
  *fastest_ = std::min(*fastest_, taken.count() / bytes_);
}

}  // namespace normonnx::cpu
