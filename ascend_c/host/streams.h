// ACL's side of common/host/stream_order.h.
#pragma once

#include "ascend_c/host/runtime.h"

namespace ubep::ascend {

struct Streams {
  class Event {
   public:
    Event() {
      // This kind can be recorded again while a stream still waits for its last recording.
      aclrtEvent made = nullptr;
      check(aclrtCreateEventExWithFlag(&made, ACL_EVENT_SYNC), "aclrtCreateEventExWithFlag");
      event_.reset(made);
    }

    void order(aclrtStream earlier, aclrtStream later) {
      check(aclrtRecordEvent(event_.get(), earlier), "aclrtRecordEvent");
      check(aclrtStreamWaitEvent(later, event_.get()), "aclrtStreamWaitEvent");
    }

   private:
    Owned<aclrtDestroyEvent> event_;
  };

  static aclmdlRI graph_of(aclrtStream stream) {
    aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    aclmdlRI graph = nullptr;
    check(aclmdlRICaptureGetInfo(stream, &status, &graph), "aclmdlRICaptureGetInfo");
    return status == ACL_MODEL_RI_CAPTURE_STATUS_NONE ? nullptr : graph;
  }
};

}  // namespace ubep::ascend
