// The two kinds of memory that a buffer holds. Both start zeroed.
#pragma once

#include <unistd.h>

#include <cstring>

#include "ascend_c/host/runtime.h"
#include "common/host/make_layout.h"

namespace ubep::ascend {

// Whole huge pages, because a key exports whole pages and so must not share one with another allocation.
class DeviceMemory {
 public:
  explicit DeviceMemory(uint64_t least_bytes) : bytes_(host::align(least_bytes, kHugePageBytes)) {
    void* first = nullptr;
    check(aclrtMalloc(&first, bytes_, ACL_MEM_MALLOC_HUGE_ONLY), "aclrtMalloc",
          "cannot reserve " + std::to_string(bytes_ >> 20) +
              " MiB; lower max_tokens, or call torch.npu.empty_cache()");
    first_.reset(first);
    check(aclrtMemset(first, bytes_, 0, bytes_), "aclrtMemset");
  }

  void* first() const { return first_.get(); }
  uint64_t bytes() const { return bytes_; }

 private:
  static constexpr uint64_t kHugePageBytes = 2 << 20;

  const uint64_t bytes_;
  Owned<aclrtFree> first_;
};

// Host memory that kernels can read and write, so that the host's access needs no copy and no wait.
class MappedMemory {
 public:
  explicit MappedMemory(uint64_t least_bytes) {
    // Registration takes whole pages, and on Linux 5.10 only pinned ones. aclrtMallocHost aligns to 64 bytes.
    const uint64_t page = uint64_t(sysconf(_SC_PAGESIZE)), bytes = host::align(least_bytes, page);
    void* pinned = nullptr;
    check(aclrtMallocHost(&pinned, bytes + page), "aclrtMallocHost");
    pinned_.reset(pinned);
    void* first = reinterpret_cast<void*>(host::align(address_of(pinned), page));
    std::memset(first, 0, bytes);
    check(aclrtHostRegister(first, bytes, ACL_HOST_REGISTER_MAPPED, &on_device_), "aclrtHostRegister",
          "the driver must be able to map host memory for the vector cores");
    on_host_.reset(first);
  }

  void* on_host() const { return on_host_.get(); }
  Address on_device() const { return address_of(on_device_); }

 private:
  Owned<aclrtFreeHost> pinned_;
  Owned<aclrtHostUnregister> on_host_;
  void* on_device_ = nullptr;
};

}  // namespace ubep::ascend
