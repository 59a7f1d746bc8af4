// Converts between ORT's statuses and exceptions, which must not cross the C ABI.
#pragma once

#include <stdexcept>
#include <string>

#include "common/ort_abi.h"

namespace normonnx::ort {

inline void check(const Api& api, Status status) {
  if (!status) return;
  const std::runtime_error error(api.GetErrorMessage(status));
  api.ReleaseStatus(status);
  throw error;
}

template <class Action>
Status status_of(const Api& api, const std::string& subject, Action action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    const int code = dynamic_cast<const std::invalid_argument*>(&error) ? kInvalidArgument : kFail;
    return api.CreateStatus(code, (subject + ": " + error.what()).c_str());
  }
}

}  // namespace normonnx::ort
