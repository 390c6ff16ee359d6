// The contract between the protocol and a worker: a CPU thread, an AIV core or a GPU warp. `run` checks every
// worker against it.
//
// A worker owns its staging memory. No verb returns before its source may be reused, but what it wrote lands
// later, by itself and in any order; only `drain` says when it has.
#pragma once

#include "common/worker.h"

namespace ubep {

// A verb may be a plain, const or static member, but not overloaded.
template <class Member, class Signature>
constexpr bool kHasSignature = false;
template <class Result, class... Parameters>
constexpr bool kHasSignature<Result (*)(Parameters...), Result(Parameters...)> = true;
template <class Result, class Owner, class... Parameters>
constexpr bool kHasSignature<Result (Owner::*)(Parameters...), Result(Parameters...)> = true;
template <class Result, class Owner, class... Parameters>
constexpr bool kHasSignature<Result (Owner::*)(Parameters...) const, Result(Parameters...)> = true;

// The compiler's message names the struct in which this fails, and so the group.
#define UBEP_VERB(name, ...) \
  static_assert(kHasSignature<decltype(&T::name), __VA_ARGS__>, #name " must be " #__VA_ARGS__)

// Of a worker's type `Words`, a view of 32-bit words.
template <class T>
struct WordVerbs {
  UBEP_VERB(get, uint32_t(int index));
  UBEP_VERB(set, void(int index, uint32_t value));
  UBEP_VERB(from, T(int index));
  UBEP_VERB(fill, void(const T& source, int count));
  UBEP_VERB(clear, void(int count));
};

template <class T, class Words = typename T::Words>
struct StagingVerbs : WordVerbs<Words> {
  // `scratch_words` for the protocol's own use.
  UBEP_VERB(scratch, Words());
  // Starts to read global memory. The result is valid after `wait_reads`, until the stage is reused.
  UBEP_VERB(read, Words(Stage, Address, int words));
  UBEP_VERB(read_into, void(const Words& scratch, Address, int words));  // the same, for longer
  // The same for messages that have been polled, without their flags.
  UBEP_VERB(fetch, Table<Words>(Stage, const Strided& messages, int count, const Blocking&));
  UBEP_VERB(wait_reads, void());
  // The next two verbs send this message, as often as asked.
  UBEP_VERB(new_message, Words(int words));
  UBEP_VERB(write, void(Address, int words));                         // its words as they are
  UBEP_VERB(publish, void(Address, const Blocking&, uint64_t flag));  // the flag is never seen before them
  // Returns once everything written so far is visible to all.
  UBEP_VERB(drain, void());
};

// A slot's key is its destination's place in the mapper's order. It has none if it is dead, names no real
// expert, or repeats a rank within its token.
template <class T, class Words = typename T::Words>
struct RoutingVerbs {
  // Returns the first slot with a bad id, or -1. If `keep` is not 0, writes each slot's expert, or kNone,
  // there. A worker that only sends whole tokens need not look for bad ids. Unless `phase` is -1, each id
  // first becomes one of its replicas.
  UBEP_VERB(load_routing, int(const ubep_call&, Address keep, int phase));
  // For each pivot, the keys below it. The result is indexed like Three, until the next routing verb.
  UBEP_VERB(count_below, typename T::Counts(const Three& pivots));
  UBEP_VERB(select_tokens, Words(int key));  // a bit for each token that has that key
  UBEP_VERB(experts_of, Words(int token));   // its top_k experts, or kNone
  // Writes a record for each further token that has one of the listing's experts, until `room` are there or
  // the tokens end, and returns how many.
  UBEP_VERB(list_rows, int(Listing<Words>&, const Table<Words>& records, int room));
  // Each row of the fetched headers plus those before it, modulo 2^32. It may take their place.
  UBEP_VERB(running_sums, Table<Words>(const Table<Words>&, Shape));
};

// The four loads make a row current; the four verbs after them use it.
template <class T, class Words = typename T::Words>
struct RowVerbs {
  // A dispatch's token in its format, scales included. Returns the bits of an int8 row's scale.
  UBEP_VERB(load_token, uint32_t(const ubep_call&, int token));
  UBEP_VERB(load_row, void(Address, int bytes));                   // from a tensor, as it is
  UBEP_VERB(load_sum, void(const Terms<Words>&));                  // which must last as long as it is current
  UBEP_VERB(load_cell, void(Address, const Blocking&));            // from this rank's window
  UBEP_VERB(count_markers, int(const Blocking&, uint64_t value));  // how many would equal the value
  // Into a cell, or one after another into several. No marker is ever seen before the rest of its block.
  UBEP_VERB(send_row, void(Address, const Blocking&, MarkerSwap));
  // Into these rows of the call's output, and of its scales if the payload has any.
  UBEP_VERB(place_row, void(const ubep_call&, const Words& places, int count));
  // A plain row times a weight, as `reduce` gives it. Returns its dot product with `other`, in any order.
  UBEP_VERB(place_gradient, uint32_t(const ubep_call&, Address to, uint32_t weight, Address other));
  UBEP_VERB(expect_row, void(Address, int bytes));  // a hint of the next load from a tensor
  // The weighted sum that defines combine. A term may be `out` itself.
  UBEP_VERB(reduce, void(const Terms<Words>&, Address out));
  UBEP_VERB(fill_bytes, void(Address, uint64_t bytes, uint8_t value));
  // Whether it reads rows in the regions that peers lend. Where a copy is how a row crosses the link anyway,
  // that saves nothing.
  static_assert(sizeof(T::kBorrows) == sizeof(bool));
};

template <class T, class Words = typename T::Words>
struct ArrivalVerbs {
  // How many messages in a row, from the first, have that flag.
  UBEP_VERB(poll_flags, int(const Strided& messages, int count, uint64_t flag));
  // Looks at the cells of the list that have a bit. What it sees of a block's marker holds for every later
  // load of the block.
  UBEP_VERB(poll_cells, Arrivals<Words>(const Cells&, const Words& list, uint32_t bits, const Watch&));
  UBEP_VERB(arm, void(Address, const Blocking&, uint64_t value));  // sets every marker of a used row
  // In this rank's window, ahead of the loads that follow.
  UBEP_VERB(swap_markers, void(Address, const Blocking&, uint64_t from, uint64_t to));
};

template <class T>
struct WaitingVerbs {
  UBEP_VERB(index, int());                   // this worker's place in the launch
  UBEP_VERB(clock, int64_t());               // nanoseconds
  UBEP_VERB(idle, void(int64_t waited_ns));  // rests
  static_assert(T::kPollsPerCheck >= 1, "the polls between two looks at the error words and the clock");
  UBEP_VERB(count_bits, int(uint32_t word));  // these two are static
  UBEP_VERB(lowest_bit, int(uint32_t word));
};

#undef UBEP_VERB

template <class T>
struct Contract : StagingVerbs<T>, RoutingVerbs<T>, RowVerbs<T>, ArrivalVerbs<T>, WaitingVerbs<T> {};

}  // namespace ubep
