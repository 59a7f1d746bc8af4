// swapcontext makes a system call per switch, so ucontext only starts a fiber. This file is built
// without sanitizers, which would take each jump for an exception and unpoison the stack.
#include "fiber.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 * 1024;

// __builtin_longjmp may not share a function with __builtin_setjmp.
[[gnu::noinline]] void jump(void** registers) { __builtin_longjmp(registers, 1); }

[[gnu::noinline]] void call_on_stack(void (*function)(), const void* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {const_cast<void*>(stack), 0, kStackBytes};
  makecontext(&context, function, 0);
  setcontext(&context);
}

}  // namespace

Fiber::Context Fiber::caller_{};
Fiber* Fiber::running_ = nullptr;

Fiber::Fiber(void (*body)()) : body_(body) {
  context_.stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context_.stack == MAP_FAILED) throw std::bad_alloc();
  context_.stack_bytes = kStackBytes;
}

Fiber::~Fiber() { munmap(const_cast<void*>(context_.stack), kStackBytes); }

void Fiber::resume() {
  const bool first_time = !started_;
  started_ = true;
  running_ = this;
  switch_context(caller_, context_, first_time);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void Fiber::suspend() {
  switch_context(running_->context_, caller_, false);
  __sanitizer_finish_switch_fiber(nullptr, &caller_.stack, &caller_.stack_bytes);
}

void Fiber::start() {
  __sanitizer_finish_switch_fiber(nullptr, &caller_.stack, &caller_.stack_bytes);
  running_->body_();
}

[[gnu::noinline]] void Fiber::switch_context(Context& from, Context& to, bool first_time) {
  if (__builtin_setjmp(from.registers) != 0) return;
  // Stays empty: the library is built without ASan's use-after-return stacks.
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (first_time) call_on_stack(start, to.stack);
  jump(to.registers);
}

}  // namespace emulator
