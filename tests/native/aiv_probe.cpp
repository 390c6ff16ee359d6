// Runs kernels in the simulator of the vector core and prints what they saw, for
// tests/sim/test_aiv_simulator.py.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <iostream>
#include <iterator>
#include <vector>

#include "tests/native/aiv_kernels.h"

void ubep::sim::aiv::enqueue(void* stream, uint32_t blocks, std::function<void()> kernel) {
  static_cast<Device*>(stream)->run(blocks, kernel);
}

namespace {

constexpr uint32_t kRowWords = 1024, kFlagAt = 8192;

// The good twin follows the bad kernel on one device, which shows that a violation leaves nothing behind.
void try_rules() {
  for (const auto& [name, rule] : rules()) {
    Device device(Options::from_environment());
    add_memory(device);
    for (const bool bad : {true, false}) {
      std::memset(memory, 0, sizeof memory);
      std::cout << name << (bad ? " bad " : " good ");
      try {
        rule(device, bad);
      } catch (const ubep::sim::Violation& violation) {
        std::cout << violation.what();
      }
      std::cout << '\0';
    }
  }
}

void fill(uint32_t address, int32_t value) {
  Duplicate(ub<int32_t>(address, kRowWords), value, kRowWords);
  PipeBarrier<PIPE_ALL>();
}

LocalTensor<int32_t> load(uint64_t offset, uint32_t words, void* base = memory) {
  const LocalTensor<int32_t> to = ub<int32_t>(4096, kRowWords);
  SYNC(S_MTE2);
  DataCopy(to, gm<int32_t>(offset, base), words);
  SYNC(MTE2_S);
  return to;
}

void store_row(void* base = memory) { DataCopy(gm<int32_t>(0, base), ub<int32_t>(0, kRowWords), kRowWords); }

// A letter for each block of the row: its words are all the `n`ewest value, all an `o`lder one, or `t`orn.
std::string look_at_row(int32_t newest, void* base = memory) {
  const LocalTensor<int32_t> row = load(0, kRowWords, base);
  std::string seen;
  for (uint32_t first = 0; first < kRowWords; first += 128) {
    bool is_whole = true;
    for (uint32_t word = 1; word < 128; ++word) is_whole &= row.GetValue(first + word) == row.GetValue(first);
    seen += !is_whole ? 't' : row.GetValue(first) == newest ? 'n' : 'o';
  }
  return seen;
}

// Prints what the kernel returns on core 0 with each of 200 seeds.
void over_seeds(uint32_t blocks, const std::function<std::string()>& kernel) {
  Options options = Options::from_environment();
  for (int trial = 0; trial < 200; ++trial, ++options.seed) {
    Device device(options);
    add_memory(device);
    std::memset(memory, 0, sizeof memory);
    run(device, blocks, [&] {
      const std::string seen = kernel();
      if (GetBlockIdx() == 0) std::cout << seen << '\n';
    });
  }
}

// Core 1 stores a row, does `between`, and stores a flag. Core 0 looks at the row once it has seen the flag.
void pass_message(const std::string& between) {
  over_seeds(2, [&]() -> std::string {
    if (GetBlockIdx() == 0) {
      while (load(kFlagAt, 8).GetValue(0) == 0) continue;
      return look_at_row(1);
    }
    fill(0, 1);
    if (between == "early-event") SetFlag<HardEvent::MTE3_S>(1);
    store_row();
    if (between == "early-event") WaitFlag<HardEvent::MTE3_S>(1);
    if (between == "barrier") PipeBarrier<PIPE_MTE3>();
    if (between == "drain") SYNC(MTE3_S);
    if (between == "reuse" || between == "chain") SYNC(MTE3_V);
    if (between == "chain") SYNC(V_MTE3);
    DataCopy(gm<int32_t>(kFlagAt), ub<int32_t>(), 8);
    return "";
  });
}

void read_back(const std::string& between) {
  over_seeds(1, [&] {
    fill(0, 1);
    store_row();
    if (between == "event") SYNC(MTE3_MTE2);
    return look_at_row(1);
  });
}

// The last block lands before the first leaves, and one load takes both.
void read_in_one_load() {
  over_seeds(2, []() -> std::string {
    if (GetBlockIdx() == 0) {
      std::string seen;
      while ((seen = look_at_row(1))[0] != 'n') continue;
      return seen;
    }
    fill(0, 1);
    DataCopy(gm<int32_t>(4 * kRowWords - 512), ub<int32_t>(), 128);
    PipeBarrier<PIPE_MTE3>();
    DataCopy(gm<int32_t>(), ub<int32_t>(), 128);
    return "";
  });
}

// A child stores the row again and again, and its parent prints what it sees.
void watch_another_process() {
  constexpr int32_t kRounds = 200;
  void* shared = mmap(nullptr, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Device device(Options::from_environment());
  device.memory.add({"shared", uint64_t(shared), 4096, true, static_cast<uint32_t*>(shared) + 1024});
  if (fork() == 0) {
    run(device, 1, [&] {
      for (int32_t round = 1; round <= kRounds; ++round) fill(0, round), store_row(shared), SYNC(MTE3_S);
    });
    _exit(0);
  }
  run(device, 1, [&] {
    const int64_t deadline = GetSystemCycle() + 50'000'000ll * 60;
    for (std::string seen; seen != "nnnnnnnn" && GetSystemCycle() < deadline;) {
      std::cout << (seen = look_at_row(kRounds, shared)) << '\n';
    }
  });
  wait(nullptr);
}

void waiting_kernel(int64_t cycles) {
  InitSocState();
  for (const int64_t start = GetSystemCycle(); GetSystemCycle() - start < cycles;)
    load(512 * GetBlockIdx(), 8);
  PipeBarrier<PIPE_ALL>();
}

void pass_a_deadline() {
  Device device(Options::from_environment());
  add_memory(device);
  UBEP_LAUNCH(waiting_kernel, 2, &device)(25'000'000);
  std::cout << device.stall_report;
}

// Standard input goes through `step` to standard output, 1024 elements at a time.
template <class To, class From, class Step>
void filter(Step step, uint32_t results = 1024) {
  const std::vector<char> in{std::istreambuf_iterator<char>(std::cin), {}};
  const uint64_t tiles = in.size() / sizeof(From) / 1024;
  std::vector<To> out(tiles * results);
  Device device({});
  device.memory.add({"in", uint64_t(in.data()), in.size(), false});
  device.memory.add({"out", uint64_t(out.data()), out.size() * sizeof(To)});
  run(device, 1, [&] {
    const auto from = ub<From>(0, 1024);
    const auto to = ub<To>(8192, 1024);
    for (uint64_t tile = 0; tile < tiles; ++tile) {
      DataCopy(from, gm<From>(0, const_cast<char*>(in.data()))[tile * 1024], 1024);
      PipeBarrier<PIPE_ALL>();
      step(to, from);
      PipeBarrier<PIPE_ALL>();
      DataCopy(gm<To>(0, out.data())[tile * results], to, results);
    }
  });
  std::fwrite(out.data(), sizeof(To), out.size(), stdout);
}

template <class To, class From>
void cast(RoundMode mode) {
  filter<To, From>([=](auto to, auto from) { Cast(to, from, mode, 1024); });
}

void cast(const std::string& pair, RoundMode mode) {
  if (pair == "bfloat16-float32") cast<float, bfloat16_t>(mode);
  if (pair == "float16-float32") cast<float, half>(mode);
  if (pair == "float16-int8") cast<int8_t, half>(mode);
  if (pair == "float32-bfloat16") cast<bfloat16_t, float>(mode);
  if (pair == "float32-float16") cast<half, float>(mode);
  if (pair == "float32-float32") cast<float, float>(mode);
  if (pair == "float32-int32") cast<int32_t, float>(mode);
  if (pair == "int8-float16") cast<half, int8_t>(mode);
  if (pair == "int32-float32") cast<float, int32_t>(mode);
  if (pair == "int64-int32") cast<int32_t, int64_t>(mode);
}

// The two halves of a tile are the operands; the scalar is 3.
template <class T>
void compute(const std::string& call) {
  const auto step = [&](auto to, auto from) {
    if (call == "Add") Add(to, from, from[512], 512);
    if (call == "Mul") Mul(to, from, from[512], 512);
    if (call == "Max") Max(to, from, from[512], 512);
    if (call == "Adds") Adds(to, from, T(3), 512);
    if (call == "Muls") Muls(to, from, T(3), 512);
    if (call == "Mins") Mins(to, from, T(3), 512);
    if (call == "ShiftRight") ShiftRight(to, from, T(3), 512);
    if (call == "Abs") Abs(to, from, 512);
    if (call == "Gather") Gather(to, from, ub<uint32_t>(2048, 512), 8, 512);
  };
  filter<T, T>(step, 512);
}

void compare(CMPMODE mode) {
  filter<uint8_t, float>([=](auto to, auto from) { CompareScalar(to, from, 3.0f, mode, 1024); }, 128);
}

}  // namespace

int main(int count, char** words) try {
  const std::string what = words[1], how = count > 2 ? words[2] : "";
  if (what == "rules") try_rules();
  if (what == "message") pass_message(how);
  if (what == "read-back") read_back(how);
  if (what == "one-load") read_in_one_load();
  if (what == "processes") watch_another_process();
  if (what == "deadline") pass_a_deadline();
  if (what == "cast") cast(how, RoundMode(std::stoi(words[3])));
  if (what == "float32") compute<float>(how);
  if (what == "int32") compute<int32_t>(how);
  if (what == "compare") compare(CMPMODE(std::stoi(how)));
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
