// One worker's view of one call: its number, its deadline and its failure.
//
// A finder reports its fault to its own host first, since a write to a dead peer's window may end the kernel.
// Then it writes the fault into the other windows, drains, and writes the error word that names it. Every
// wait polls the error words, and whoever sees one copies the fault to its host. Nothing clears an error
// word, so a buffer stays failed. A long wait also polls the abort flag, by which the host reports Ctrl-C or
// a dead peer.
#pragma once

#include "common/worker.h"

namespace ubep {

// A wait shorter than this is ordinary, and spends nothing on finding out why it lasts.
constexpr int64_t kLongWaitNs = 50'000'000;
// And a shorter one than this is not worth timing for each rank.
constexpr int64_t kBriefWaitNs = 50'000;

// The part of a ubep_fault that the call itself does not give.
struct Fault {
  int kind, phase, peer;
  int64_t got, expected;
};

template <class Worker>
class Call {
 public:
  using Words = typename Worker::Words;

  Worker& worker;
  const Context& context;
  const ubep_plan& plan;
  const Layout& layout;
  const ubep_call& args;

  UBEP_FN Call(Worker& self, const Context& buffer, const ubep_call& arguments)
      : worker(self), context(buffer), plan(buffer.plan), layout(buffer.layout), args(arguments) {}

  // False if the buffer has failed already. The number then stands still, so that it never laps the
  // few bits of it that an error word holds. All launches of a call have the same number.
  UBEP_FN bool begin() {
    const Address own = context.calls().at(worker.index());
    const Words last = worker.read(kCallStage, own, 2);
    tables_ = worker.read(kTableStage, context.tables(), layout.index.words);
    if (args.operation == UBEP_COMBINE || args.replays != 0)
      head_ = worker.read(kHeadStage, handle().head(), kHeadWords);
    const ErrorWords error_words = read_error_words();
    number_ = get_pair(last, 0) + 1;
    if (takes_error(error_words)) return false;
    if (!receives()) return true;
    set_pair(worker.new_message(2), 0, number_);
    worker.write(own, 2);
    return true;
  }

  UBEP_FN uint64_t number() const { return number_; }
  UBEP_FN int parity() const { return int(number_ & 1); }
  // -1 where the ids are the experts themselves.
  UBEP_FN int phase() const {
    return args.replays != 0 || table(layout.index.choice_words, 0) == 0 ? -1 : phase_of_call(number_);
  }
  UBEP_FN bool leads() const { return worker.index() == 0; }
  UBEP_FN int num_tokens() const { return int(args.num_tokens); }
  UBEP_FN bool is_whole() const { return args.part == UBEP_WHOLE; }
  UBEP_FN bool sends() const { return args.part != UBEP_FINISH; }
  UBEP_FN bool receives() const { return is_whole() || args.part == UBEP_FINISH; }
  UBEP_FN Handle handle() const { return handle_of(plan, args); }
  UBEP_FN const Words& head() const { return head_; }  // of a handle that an earlier call has written
  UBEP_FN Strided rows_of_x() const { return context.rows_of_x(args); }
  UBEP_FN Blocking row() const { return layout.row.holding(payload_bytes(args.format)); }

  UBEP_FN Address window(int rank) const { return get_pair(tables_, layout.index.windows + 2 * rank); }
  UBEP_FN int rank_of_key(int key) const { return table(layout.index.rank_of_key, key); }
  UBEP_FN int rank_of_expert(int expert) const {
    return rank_of_key(table(layout.index.key_of_expert, expert));
  }
  UBEP_FN Range experts(int rank) const {
    return {table(layout.index.first_expert, rank), table(layout.index.first_expert, rank + 1)};
  }

  // A split call has one role in each launch, and gives it all the workers.
  UBEP_FN int num_receivers() const { return is_whole() ? plan.num_reorderers : plan.num_workers; }

  UBEP_FN Table<Words> items() const { return {worker.scratch().from(kScratchItems), item_words(plan)}; }
  UBEP_FN Words word_per_expert() const { return worker.scratch().from(scratch_experts(plan)); }

  UBEP_FN int num_local_experts() const { return experts(plan.rank).end - experts(plan.rank).begin; }

  // Words that nobody is writing.
  UBEP_FN Words read_now(Stage stage, Address address, int words) {
    const Words read = worker.read(stage, address, words);
    worker.wait_reads();
    return read;
  }

  UBEP_FN void write_word(Address address, uint32_t value) {
    worker.new_message(1).set(0, value);
    worker.write(address, 1);
  }

  // To an int64 that only this worker writes.
  UBEP_FN void add(Address address, uint64_t amount) {
    const uint64_t sum = get_pair(read_now(kExpertStage, address, 2), 0) + amount;
    set_pair(worker.new_message(2), 0, sum);
    worker.write(address, 2);
  }

  // A word that others may be writing, or that has been polled.
  UBEP_FN uint32_t read_word(Address address) { return read_now(kErrorStage, address, 1).get(0); }

  // Every wait calls this after each poll that found nothing, and gives up if it returns false.
  UBEP_FN bool keep_waiting(int phase, int peer) {
    if (++polls_ % Worker::kPollsPerCheck != 0) return true;
    if (sees_error()) return false;
    const int64_t now = worker.clock();
    if (!stalled_) stalled_at_ = now;
    stalled_ = true;
    const int64_t waited = now - stalled_at_;
    // A worker that waits for its neighbours outlasts them, since they know which peer is silent.
    const int64_t limit = peer == plan.rank ? 2 * plan.timeout_ns : plan.timeout_ns;
    if (waited > limit) return fail({UBEP_TIMEOUT, phase, peer, waited, 0});
    worker.idle(waited);
    const int64_t period = lesser(int64_t(kLongWaitNs), plan.timeout_ns / 4);
    if (waited < period) return true;
    const uint32_t abort_flag = read_word(context.status + uint64_t(abort_flag_offset(plan)));
    if (abort_flag != 0) return fail({owner_of(abort_flag), phase, position_of(abort_flag), 0, 0});
    const uint32_t tick = uint32_t(now >> kTickBits);
    if (peer == plan.rank || tick - heartbeats_at_ < uint32_t(period >> kTickBits)) return true;
    if (waited >= plan.warning_ns && !warned_) {
      warned_ = true;
      compose({UBEP_TIMEOUT, phase, peer, waited, 0});
      tell_host(kStatusLongWait);
    }
    heartbeats_at_ = tick;
    send_heartbeats();
    return true;
  }

  // Restarts the deadline: something has arrived.
  UBEP_FN void progress() { stalled_ = false; }
  UBEP_FN int64_t waited() const {
    return stalled_ && polls_ % Worker::kPollsPerCheck == 0 ? worker.clock() - stalled_at_ : 0;
  }

  // Waits for `count` messages. Parts of headers come from their ranks, all others from this one. A brief
  // wait may return before they have come, and then `waited` is not 0.
  UBEP_FN bool await(const Strided& messages, int count, int phase, bool is_brief = false) {
    int arrived = 0;
    while ((arrived += worker.poll_flags(messages.from(arrived), count - arrived, number_)) < count) {
      if (!keep_waiting(phase, phase == UBEP_HEADERS ? context.rank_of_part(arrived) : plan.rank))
        return false;
      if (is_brief && waited() >= kBriefWaitNs) return true;
    }
    progress();
    return true;
  }

  // Drains, then waits until all of this rank's workers have. A call has barriers 0 and 1.
  UBEP_FN bool barrier(int which) {
    worker.drain();
    if (plan.num_workers == 1) return true;
    worker.new_message(0);
    worker.publish(context.barrier(which).at(worker.index()), layout.flag, number_);
    return await(context.barrier(which), plan.num_workers, UBEP_BARRIER);
  }

  // Returns false, for its callers to pass on. The rest waits for `end`, so that it is compiled only once.
  UBEP_FN bool fail(const Fault& fault) {
    fault_ = fault;
    return false;
  }

  // Drains, makes a failure known to the peers and the host, and returns whether there is one.
  UBEP_FN bool end() {
    worker.drain();
    const bool finds = !sees_error() && fault_.kind != 0;
    if (finds) {
      finder_ = plan.rank;
      compose(fault_);
      worker.write(finders_fault(), fault_words(plan));
      worker.drain();
    }
    if (finder_ < 0) return false;
    load_fault();
    tell_host(kStatusFault);
    if (finds) announce();
    return true;
  }

 private:
  // Heartbeats are timed in ticks of about a microsecond, which may wrap. That spares a GPU a register.
  static constexpr int kTickBits = 10;

  struct ErrorWords {
    uint32_t even, odd;
  };

  UBEP_FN bool sees_error() { return takes_error(read_error_words()); }

  static UBEP_FN uint32_t heartbeat(uint64_t call) { return uint32_t(call) << 1 | 1; }

  UBEP_FN bool has_header(int rank, uint64_t call) {
    return worker.poll_flags(context.headers(context.window, int(call & 1)).from(rank), 1, call) != 0;
  }

  // Only to ranks that are in the next call, and miss this one there. Any other may be dead.
  UBEP_FN void send_heartbeats() {
    worker.new_message(1).set(0, heartbeat(number_));
    for (int rank = 0; rank < plan.num_ranks; ++rank) {
      if (rank == plan.rank || !has_header(rank, number_ + 1)) continue;
      worker.write(context.faults(window(rank)).at(plan.rank) + kHeartbeatOffset, 1);
    }
    worker.drain();  // the next ones go to the same words
  }

  // A rank that fell silent while it sent can hold a peer in the last call, and let this rank go on. Both
  // headers are then missing, but only the peer has sent a heartbeat.
  UBEP_FN bool is_silent(int rank, int awaited) {
    if (rank == plan.rank || has_header(rank, number_)) return rank == awaited;
    return read_word(context.faults(context.window).at(rank) + kHeartbeatOffset) != heartbeat(number_ - 1);
  }

  static UBEP_FN bool is_loss(int kind) { return kind == UBEP_TIMEOUT || kind == UBEP_PEER_GONE; }

  // Makes the message a ubep_fault.
  UBEP_FN void compose(const Fault& fault) {
    const Words record = worker.new_message(fault_words(plan));
    // A worker that waits for a rank's rows may time out before the leader, who waits for its header.
    const bool is_late = is_loss(fault.kind) && fault.peer != plan.rank && !has_header(fault.peer, number_);
    set_pair(record, 0,
             uint32_t(fault.kind) | uint64_t(is_late && fault.phase == UBEP_ROWS ? UBEP_HEADERS : fault.phase)
                                        << 32);
    set_pair(record, 2, args.operation | uint64_t(plan.rank) << 32);
    set_pair(record, 4, uint32_t(fault.peer));
    set_pair(record, 6, number_);
    set_pair(record, 8, uint64_t(fault.got));
    set_pair(record, 10, uint64_t(fault.expected));
    uint32_t silent = 0, any = 0;
    for (int rank = plan.num_ranks - 1; rank >= 0; --rank) {
      const bool gone = fault.kind == UBEP_PEER_GONE && rank == fault.peer;
      silent = silent << 1 | uint32_t(gone || (is_loss(fault.kind) && is_silent(rank, fault.peer)));
      any |= silent;
      if (rank % 32 == 0) record.set(kFaultWords + rank / 32, silent);
    }
    // A rank that sent a heartbeat may have fallen silent since.
    if (any == 0 && is_loss(fault.kind)) record.set(kFaultWords + fault.peer / 32, 1u << fault.peer % 32);
  }

  UBEP_FN Address finders_fault() const { return context.faults(context.window).at(finder_); }
  UBEP_FN uint32_t silent_ranks(int word) {
    return read_word(finders_fault() + uint64_t(kFaultWords + word) * kWordBytes);
  }

  // Makes the message the finder's fault.
  UBEP_FN void load_fault() {
    const Words head = read_now(kErrorStage, finders_fault(), kFaultWords);
    const Words record = worker.new_message(fault_words(plan));
    record.fill(head, kFaultWords);
    for (int word = kFaultWords; word < fault_words(plan); ++word)
      record.set(word, silent_ranks(word - kFaultWords));
  }

  // Sends the message to this worker's line of the status, and then names that line in the given word.
  UBEP_FN void tell_host(int word) {
    worker.write(context.status_fault(worker.index()), fault_words(plan));
    worker.drain();
    write_word(context.status + uint64_t(word) * kWordBytes, uint32_t(worker.index() + 1));
    worker.drain();
  }

  UBEP_FN bool may_write(int rank) {
    return plan.unmaps_dead_peers == 0 || rank == plan.rank ||
           (silent_ranks(rank / 32) >> rank % 32 & 1) == 0;
  }

  UBEP_FN void announce() {
    load_fault();
    for (int rank = 0; rank < plan.num_ranks; ++rank) {
      if (rank != plan.rank && may_write(rank))
        worker.write(context.faults(window(rank)).at(plan.rank), fault_words(plan));
    }
    worker.drain();
    // A lost rank may also be holding peers in the last call, so that error word concerns them too.
    worker.new_message(1).set(
        0, uint32_t((number_ - (is_loss(fault_.kind) ? 1 : 0)) << 16) | uint32_t(plan.rank + 1));
    for (int rank = 0; rank < plan.num_ranks; ++rank) {
      if (may_write(rank)) worker.write(context.error_words(window(rank)).at(parity()), 1);
    }
    worker.drain();
  }

  UBEP_FN int table(int start, int index) const { return int(tables_.get(start + index)); }

  UBEP_FN ErrorWords read_error_words() {
    const Strided error_words = context.error_words(context.window);
    const Words even = worker.read(kErrorStage, error_words.at(0), 1);
    const Words odd = worker.read(kOddErrorStage, error_words.at(1), 1);
    worker.wait_reads();
    return {even.get(0), odd.get(0)};
  }

  // A peer that failed in the next call has done its part of this one, which may therefore finish. Each
  // half has its own error word so that such a later one cannot hide an earlier one.
  UBEP_FN bool concerns(uint32_t error_word) const {
    return error_word != 0 && error_word >> 16 != ((number_ + 1) & 0xFFFF);
  }

  UBEP_FN bool takes_error(const ErrorWords& error_words) {
    const uint32_t current = parity() == 0 ? error_words.even : error_words.odd;
    const uint32_t other = parity() == 0 ? error_words.odd : error_words.even;
    const uint32_t error_word = concerns(other) ? other : current;
    if (concerns(error_word)) finder_ = int(((error_word & 0xFFFF) - 1) % uint32_t(plan.num_ranks));
    return finder_ >= 0;
  }

  Words tables_{}, head_{};
  uint64_t number_ = 0;
  int64_t stalled_at_ = 0;
  uint32_t polls_ = 0, heartbeats_at_ = 0;
  Fault fault_{};
  int finder_ = -1;
  bool stalled_ = false, warned_ = false;
};

}  // namespace ubep
