// Keeps the calls on one buffer from overlapping when the stream changes between them.
//
// Staying on one stream costs no event. On a change, the new stream waits for all that the old one holds.
// A captured call runs at replay, so it is ordered only after the calls of its own graph: ACL refuses a
// dependency between a capture and a stream outside it.
#pragma once

#include <optional>

#include "ascend_c/host/runtime.h"

namespace ubep::ascend {

class StreamOrder {
 public:
  // Call before each launch.
  void enter(aclrtStream stream) {
    const aclmdlRI graph = graph_of(stream);
    Trail& trail = graph ? captured_ : eager_;
    if (trail.last && *trail.last != stream && graph_of(*trail.last) == graph) {
      check(aclrtRecordEvent(trail.event.get(), *trail.last), "aclrtRecordEvent");
      check(aclrtStreamWaitEvent(stream, trail.event.get()), "aclrtStreamWaitEvent");
    }
    trail.last = stream;
  }

 private:
  struct Trail {
    Trail() {
      // This kind can be recorded again while a stream still waits for its last recording.
      aclrtEvent made = nullptr;
      check(aclrtCreateEventExWithFlag(&made, ACL_EVENT_SYNC), "aclrtCreateEventExWithFlag");
      event.reset(made);
    }

    Owned<aclrtDestroyEvent> event;
    std::optional<aclrtStream> last;
  };

  // The graph that a stream is being captured into, or null.
  static aclmdlRI graph_of(aclrtStream stream) {
    aclmdlRICaptureStatus status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    aclmdlRI graph = nullptr;
    check(aclmdlRICaptureGetInfo(stream, &status, &graph), "aclmdlRICaptureGetInfo");
    return status == ACL_MODEL_RI_CAPTURE_STATUS_NONE ? nullptr : graph;
  }

  Trail eager_, captured_;
};

}  // namespace ubep::ascend
