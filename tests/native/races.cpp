// Ranks as threads of one process, through the CPU back end's C interface, for ThreadSanitizer.
//
// It checks that each plain access to a window is ordered by an acquire and a release. x86-64 would give that
// order anyway, and aarch64 would not.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "common/abi.h"
#include "common/host/shared_windows.h"
#include "common/policies.h"
#include "cpu/rows.h"

// The sanitizer sees no access that a wider instruction makes.
const ubep::cpu::RowRoutines ubep::cpu::kAvx2Routines = kBaselineRoutines,
                             ubep::cpu::kAvx512Routines = kBaselineRoutines;

// In place of common/host/shared_windows.cpp: the sanitizer knows memory by its address, so all ranks must
// use the same.
namespace ubep::host {

struct SharedWindows::Mapping {
  std::unique_ptr<void, void (*)(void*)> memory;
};

ubep_device describe_host(const std::string&, int) { return {}; }

SharedWindows::SharedWindows(int rank, int num_ranks, uint64_t bytes, uint64_t extent)
    : rank_(rank), bytes_(bytes), extent_(extent), mappings_(num_ranks) {
  mappings_[rank].reset(new Mapping{{std::memset(std::aligned_alloc(64, extent), 0, extent), std::free}});
}
SharedWindows::~SharedWindows() = default;
Address SharedWindows::own() const { return reinterpret_cast<Address>(mappings_[rank_]->memory.get()); }

ubep_ipc_handle SharedWindows::share() const {
  ubep_ipc_handle ipc_handle{};
  const Address address = own();
  std::memcpy(ipc_handle.bytes, &address, sizeof address);
  return ipc_handle;
}

std::vector<Address> SharedWindows::connect(const ubep_ipc_handle* ipc_handles) {
  std::vector<Address> windows(mappings_.size());
  for (Address& window : windows) std::memcpy(&window, ipc_handles++->bytes, sizeof window);
  return windows;
}

void* SharedWindows::map_again(uint64_t offset, uint64_t) const {
  return reinterpret_cast<void*>(own() + offset);
}
void SharedWindows::unmap_all() {}
void SharedWindows::count_call() {}
int SharedWindows::find_gone(bool) const { return -1; }

}  // namespace ubep::host

namespace {

constexpr int kRanks = 3, kExperts = 6, kTopK = 3, kTokens = 5, kRows = kRanks * kTokens * kTopK,
              kRounds = 60;

void require(bool ok, const char* what) {
  if (ok) return;
  std::fprintf(stderr, "%s %s\n", what, ubep_error());
  std::_Exit(1);
}

template <class T>
uint64_t address(const std::vector<T>& tensor) {
  return reinterpret_cast<uint64_t>(tensor.data());
}

struct Job {
  int protocol, hidden, block_bytes;
  ubep_ipc_handle ipc_handles[kRanks];
  pthread_barrier_t barrier;
};

ubep_buffer* set_up(Job& job, int rank) {
  const bool bsp = job.protocol == UBEP_BSP;
  const ubep_plan plan{rank,
                       kRanks,
                       kExperts,
                       kExperts / kRanks,
                       job.hidden,
                       kTopK,
                       kTokens,
                       UBEP_FP32,
                       job.protocol,
                       kExperts,  // ids
                       0,         // words of choices
                       64,
                       8,
                       bsp ? 0 : job.block_bytes,
                       0,
                       0,
                       64,                            // lent rows
                       job.block_bytes == 0 ? 1 : 2,  // header parts
                       0,                             // band tokens
                       3,
                       bsp ? 3 : 1,
                       bsp ? 0 : 1,
                       1 + rank,  // reorderers
                       1 + rank,  // reducers
                       rank % 2,  // by token
                       {kRanks - 1, kRanks - 1, kRanks - 1},
                       60'000'000'000,
                       30'000'000'000,
                       0};
  const int32_t first_expert[] = {0, 2, 4, 6},
                rank_of_key[] = {(rank + 1) % kRanks, (rank + 2) % kRanks, rank};
  const ubep_tables tables{first_expert, rank_of_key};
  const ubep_device devices[kRanks] = {};
  ubep_buffer* buffer = nullptr;
  require(!ubep_create(&plan, devices, 0, [] { return 0; }, &buffer, &job.ipc_handles[rank]), "create");
  pthread_barrier_wait(&job.barrier);
  require(!ubep_connect(buffer, &tables, job.ipc_handles), "connect");
  pthread_barrier_wait(&job.barrier);
  return buffer;
}

// The last round has a bad id.
void play(Job& job, int rank) {
  ubep_buffer* buffer = set_up(job, rank);
  std::mt19937 random(rank);
  std::vector<uint64_t> x(kTokens * job.hidden / 2), sums(x.size()), rows(kRows * job.hidden / 2), counts(2);
  std::vector<int32_t> ids(kTokens * kTopK), handle(ubep_handle_words(0, ids.size(), kRows));
  void* lent = nullptr;
  uint64_t lent_bytes = 0;
  require(!ubep_map_lent(buffer, &lent, &lent_bytes), "map");
  std::vector<float> weights(ids.size(), 0.5f), row_weights(kRows, 0.5f);
  for (int round = 0; round <= kRounds; ++round) {
    // Ones, or markers that `dc` and `sp` treat specially.
    const uint64_t ones = 0x3F8000003F800000, word = round % 4 == 1   ? 0
                                                     : round % 4 == 2 ? ubep::Sp::kSentinel
                                                                      : ones;
    std::fill(x.begin(), x.end(), word);
    for (size_t slot = 0; slot < ids.size(); ++slot)
      ids[slot] = slot % kTopK == 2 ? -1 : int(random() % kExperts);
    if (round == kRounds && rank == 1) ids[0] = kExperts;
    ubep_call call{};
    call.num_tokens = round == kRounds ? kTokens : random() % (kTokens + 1);
    call.format.value_bytes = job.hidden * sizeof(float);
    call.layout = {UBEP_PACKED, kRows, kRows, 1, kTokens, 0, 0};
    call.handle = address(handle);
    call.expert_ids = address(ids);
    call.id_bytes = sizeof ids[0];
    call.counts = address(counts);
    for (const int operation : {UBEP_DISPATCH, UBEP_COMBINE}) {
      call.operation = operation;
      call.x = address(operation == UBEP_DISPATCH ? x : rows);
      call.out = address(operation == UBEP_DISPATCH ? rows : sums);
      // Each rank chooses for itself whether it splits a call or lends its rows.
      const int way = round == kRounds ? 0 : int(random() % 3);
      call.presum = operation == UBEP_COMBINE && round % 3 == 0;
      call.weights = address(call.presum ? row_weights : weights);
      call.lent = operation == UBEP_COMBINE && way == 1 && !call.presum;
      if (call.lent)
        call.x = reinterpret_cast<uint64_t>(std::memcpy(lent, rows.data(), rows.size() * sizeof rows[0]));
      for (const int part :
           way == 2 ? std::vector<int>{UBEP_START, UBEP_FINISH} : std::vector<int>{UBEP_WHOLE}) {
        call.part = part;
        if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
        require(ubep_launch(buffer, &call, 0) == (round == kRounds ? UBEP_FAILED : 0), "launch");
      }
    }
    if (round == kRounds) break;
    for (uint64_t at = 0; at < (counts[0] + counts[1]) * job.hidden / 2; ++at)
      require(rows[at] == word, "rows");
    for (uint64_t at = 0; word == ones && at < call.num_tokens * job.hidden / 2; ++at)
      require(sums[at] == ones, "sums");
  }
  require(ubep_find_fault(buffer)->kind == UBEP_BAD_EXPERT, "fault");
  pthread_barrier_wait(&job.barrier);
  ubep_destroy(buffer);
}

}  // namespace

int main() {
  for (const int protocol : {UBEP_TFF, UBEP_DC, UBEP_SP, UBEP_BSP}) {
    // One block, several, and a row so long that its marker waits in the queue.
    for (Job job :
         {Job{protocol, 48, 0, {}, {}}, Job{protocol, 48, 64, {}, {}}, Job{protocol, 600, 0, {}, {}}}) {
      pthread_barrier_init(&job.barrier, nullptr, kRanks);
      std::vector<std::thread> ranks;
      for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back(play, std::ref(job), rank);
      for (std::thread& rank : ranks) rank.join();
      pthread_barrier_destroy(&job.barrier);
    }
  }
  std::puts("No race.");
}

// After a failure several workers may fill the same outputs; show_failure says why that is safe.
extern "C" const char* __tsan_default_suppressions() { return "race:show_failure\n"; }
