#include "common/backend.h"

#include <memory>

namespace normonnx {

void* host_scratch(size_t bytes) {
  if (bytes == 0) return nullptr;
  thread_local std::unique_ptr<char[]> buffer;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    buffer.reset(new char[bytes]);
    capacity = bytes;
  }
  return buffer.get();
}

}  // namespace normonnx
