// A function on a stack of its own that can stop half-way and go on later.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // `body` starts at the first resume(), and never returns.
  explicit Fiber(void (*body)());
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the fiber until it calls suspend().
  void resume();
  static void suspend();

 private:
  struct Context {
    void* registers[5];  // The size that __builtin_setjmp asks for.
    const void* stack;
    size_t stack_bytes;
  };

  static void start();
  static void switch_context(Context& from, Context& to, bool first_time);

  static Context caller_;
  static Fiber* running_;
  Context context_{};
  void (*body_)();
  bool started_ = false;
};

}  // namespace emulator
