// The double buffers through which every tile of a row passes: MTE2 fills an input, V turns it into an
// output, and MTE3 stores that. With two of each, the three pipes work on neighbouring tiles at once.
#pragma once

#include "ascend_c/vector.h"

namespace ubep::ascend {

// A row in global memory, with or without a flag at the start of each block.
struct Source {
  Address address;
  bool flagged;
};

constexpr int kFlaggedPayload = kBlockBytes - kUnitBytes;

class Tiles {
 public:
  // Event 1 + i says that buffer i is free. Buffer 0 of each kind starts as the current one.
  UBEP_FN explicit Tiles(const Staging& staging) : inputs_(staging.inputs), outputs_(staging.outputs) {
    AscendC::SetFlag<AscendC::HardEvent::V_MTE2>(2);
    AscendC::SetFlag<AscendC::HardEvent::MTE3_V>(2);
  }

  // An event left set would corrupt the next kernel.
  UBEP_FN void finish() const {
    AscendC::WaitFlag<AscendC::HardEvent::V_MTE2>(2 - input_);
    AscendC::WaitFlag<AscendC::HardEvent::MTE3_V>(2 - output_);
  }

  // Loads these bytes of a row's payload, for V to use until the next load. `begin` is at a block's start.
  UBEP_FN Region load_input(const Source& row, int begin, int bytes) {
    AscendC::SetFlag<AscendC::HardEvent::V_MTE2>(1 + input_);
    input_ ^= 1;
    AscendC::WaitFlag<AscendC::HardEvent::V_MTE2>(1 + input_);
    const Region input = inputs_.part(input_, int(inputs_.bytes / 2));
    if (row.flagged) {
      const Strip blocks = Strip{row.address + kUnitBytes, kBlockBytes}.from(begin / kFlaggedPayload);
      load_pieces(input, blocks, ceil_div(bytes, kFlaggedPayload), kFlaggedPayload);
    } else {
      load(input, row.address + uint64_t(begin), bytes);
    }
    UBEP_SYNC(MTE2_V);
    return input;
  }

  // For V to fill. The previous output must have been given all of its stores.
  UBEP_FN Region next_output() {
    AscendC::SetFlag<AscendC::HardEvent::MTE3_V>(1 + output_);
    output_ ^= 1;
    AscendC::WaitFlag<AscendC::HardEvent::MTE3_V>(1 + output_);
    return output();
  }

  // Stores may follow.
  static UBEP_FN void output_filled() { UBEP_SYNC(V_MTE3); }

  UBEP_FN Region output() const { return outputs_.part(output_, int(outputs_.bytes / 2)); }

 private:
  const Region inputs_, outputs_;
  int input_ = 0, output_ = 0;
};

}  // namespace ubep::ascend
