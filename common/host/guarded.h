// No exception may cross a C interface, so it becomes a status and a text.
#pragma once

#include <exception>
#include <string>

#include "common/abi.h"

namespace ubep::host {

inline thread_local std::string last_error;

template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return UBEP_ERROR;
  }
}

}  // namespace ubep::host
