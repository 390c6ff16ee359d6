// The C interface of every native back end. Python parses this file too, so it holds plain declarations only.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { UBEP_BF16, UBEP_FP16, UBEP_FP32 };
// Rows are copied, quantised on the way, or bytes that the caller has quantised.
enum { UBEP_PLAIN, UBEP_INT8, UBEP_FP8, UBEP_FP8_DEEPEP, UBEP_FP8_POW2, UBEP_FP8_UE8M0, UBEP_SUPPLIED };
enum { UBEP_FP8_CHANNELS = 128 };  // that share a scale
// A row's scales follow its values at such a multiple of bytes. A cell holds a plain row, or the least
// payload.
enum { UBEP_SCALES_ALIGNMENT = 32, UBEP_LEAST_PAYLOAD = 256 };
enum { UBEP_PACKED, UBEP_PADDED, UBEP_TOKENS };
// A split call is two launches: the start sends, and the finish receives. A relay's dispatch may divide its
// start further: it sends rows ahead, in any number of launches with a mask each, and then announces them.
enum { UBEP_WHOLE, UBEP_START, UBEP_FINISH, UBEP_AHEAD, UBEP_ANNOUNCE };
enum { UBEP_LENT_REGIONS = 2 };
enum { UBEP_TFF, UBEP_DC, UBEP_SP, UBEP_BSP };
// The last two involve no peer, and copy `num_tokens` words. One takes a table of choices from `x`. The other
// gives `out` the statistics, as int64: the rows of each local expert, and the microseconds waited for each
// rank.
enum { UBEP_PREPARE, UBEP_DISPATCH, UBEP_COMBINE, UBEP_PLACE, UBEP_REPORT };
// Of the choice among replicas, which common/replicas.h explains.
enum { UBEP_PHASE_BITS = 10, UBEP_TOKEN_PHASES = 425 };

// Two words of the protocol pack an expert or a rank with a position among max_tokens * top_k slots,
// which sets most of these.
enum {
  UBEP_MAX_RANKS = 1024,
  UBEP_MAX_EXPERTS = 2048,
  UBEP_MAX_TOP_K = 32,
  UBEP_MAX_TOKENS = 65536,
  UBEP_MAX_HIDDEN = 131072,
  UBEP_MAX_SEGMENTS = 3
};

// What a rank knows about its device. Ranks exchange these before they map each other's windows.
typedef struct {
  uint64_t fabric;  // equal on ranks that can map each other's memory
  int64_t server;   // within the fabric
  int64_t package;  // within the server
  int64_t die;      // the device's own id within the fabric, or -1 if it has none
  int64_t process;
  uint64_t free_bytes;  // shared by the ranks on this die
  int64_t num_workers;  // the most that can run at once
  char name[64];
  int64_t longest_wait_ns;  // after which the device might kill the kernel; 0 if it never does
  // GPUs only.
  int64_t workers_per_sm;
  int64_t atomic_bytes;  // the block that the links within its island write whole, or 0
  // As described: 1 if a window of its own stays coherent for GPUs outside its island. As given to
  // ubep_create: 0 puts the windows of one host in host memory.
  int64_t peer_access;
  int64_t island;  // equal on the GPUs of a host that NVLink or xGMI is known to join
  // CPUs only.
  uint64_t lendable_bytes;  // the largest region whose rows peers may read in place, or 0
} ubep_device;

// Lets a peer map a window.
typedef struct {
  uint8_t bytes[128];
} ubep_ipc_handle;

// The scheduler's decisions. Up to `num_workers` they are equal on all ranks, except for `rank`.
typedef struct {
  int32_t rank, num_ranks, num_experts, max_local_experts, hidden, top_k, max_tokens, dtype, protocol;
  int32_t num_ids;            // the model's experts; `num_experts` counts the slots that they stand in
  int32_t choice_words;       // of the longest table of choices
  int32_t line_bytes;         // alignment of everything that is polled
  int32_t flag_bytes;         // room that a flag takes at the start of its block
  int32_t block_bytes;        // a row has one marker per block; 0 makes the whole row one block
  int32_t atomic_blocks;      // 1: the link writes `block_bytes` whole; 0: the worker writes markers last
  int32_t unmaps_dead_peers;  // 1: a write to the window of a process that has exited ends the kernel
  int32_t lent_rows;          // in each region that a rank can lend
  int32_t
      header_parts;  // a header is so many, each for a slice of the tokens, which workers list side by side
  // If not 0, the ranks are relays and each part is a band of at most so many tokens. Rows then lie by band
  // first, and by rank second, and each such pair counts as a source.
  int32_t band_tokens;
  int32_t num_workers;
  int32_t num_metadata;    // workers [0, num_metadata) send the headers
  int32_t first_sender;    // workers [first_sender, num_workers) send the rows
  int32_t num_reorderers;  // workers [0, num_reorderers) move the arriving rows to their places
  int32_t num_reducers;    // if not all, so many only sum in a large combine; with presum, half as many
  int32_t by_token;        // 1: senders take whole tokens in turn, and no segments
  int32_t segment_ends[UBEP_MAX_SEGMENTS];  // in keys; unused segments are empty
  int64_t timeout_ns;
  int64_t warning_ns;  // after which a wait shows in ubep_find_long_wait
  uint64_t last_call;  // the first call gets the next number
} ubep_plan;

// A key is a rank's place in the mapper's destination order; this rank's own comes last.
typedef struct {
  const int32_t* first_expert;  // [num_ranks + 1]
  const int32_t* rank_of_key;   // [num_ranks]
} ubep_tables;

// What a row is, on the way and in the output. A combine of supplied rows does not sum them: it collects each
// slot's row, in an output of [num_tokens, top_k, value_bytes].
typedef struct {
  uint64_t kind;
  uint64_t value_bytes, scale_bytes, scale_item_bytes;  // of a row, of its scales, and of one of those
  uint64_t description;                                 // of a supplied format; ranks must agree on it
} ubep_format;

// Where the experts' rows lie. Each rank chooses its own.
typedef struct {
  uint64_t kind;
  uint64_t num_rows;    // of `out` in dispatch, of `x` in combine
  uint64_t capacity;    // the most slots that may arrive
  uint64_t align;       // packed: each expert starts at a multiple of this
  uint64_t max_tokens;  // of any rank
  uint64_t
      num_offsets;      // 0, or local experts + 1: the handle starts with their first rows and the valid rows
  uint64_t cumulative;  // dispatch's counts are inclusive prefix sums
} ubep_layout;

// One launch. Addresses are the device's.
typedef struct {
  uint64_t operation, num_tokens;
  ubep_format format;
  ubep_layout layout;
  uint64_t x, out, handle;
  uint64_t weights;  // fp32, for each slot, or with `presum` for each row of `x`; 0 stands for ones
  uint64_t expert_ids, id_bytes;
  uint64_t mask, mask_width;  // entries per token: 0, 1 or top_k
  uint64_t scales, counts;    // outputs

  // Options, each off at 0.
  uint64_t part;
  uint64_t x_scales;               // of supplied rows
  uint64_t column_rows;            // `scales` is column-major, in matrices of this many rows
  uint64_t weighted, out_weights;  // dispatch's weights travel with the rows
  uint64_t out_ids;                // int64 [num_rows, top_k], for the tokens layout
  uint64_t replays;                // `expert_ids` are the handle's, which stays as it is
  uint64_t presum;
  uint64_t zeroes;  // a dispatch writes zeros into every unused row
  // A replay that is the backward pass of a combine of `expert_rows`: each row is stored times its weight,
  // and `out_weights` gets its dot product with that row of them. With `presum`, `weights` are the
  // receiver's.
  uint64_t backward, expert_rows;
  uint64_t lent;  // `x` is this lent region, counted from 1
  // Of a relay's dispatch: int32 [header_parts + 1], where each band's tokens start; and the bytes from one
  // row of `x` to the next.
  uint64_t band_starts, x_pitch;

  // What only CANN's and DeepEP's calls have, each off at 0.
  uint64_t waits;          // int64 [num_ranks]: gains the microseconds waited for each rank's header
  uint64_t source_counts;  // int32 [local experts, sources]: gets the inclusive prefix sums of the rows
  uint64_t source_rows;    // int32 [sources]: gets those of the tokens that arrive
  // Ids from num_ids up, in this order, which are never sent. In combine their rows are: none; the
  // token's row of `own_x`; and its row of `const_rows`, fp32 [const_experts, num_tokens, hidden].
  uint64_t zero_experts, copy_experts, const_experts;
  uint64_t own_x, const_rows;
  // [num_tokens, hidden]: added last, to each token that has a live slot; or first, to every token, where
  // each rank returns one row.
  uint64_t addend, second_addend;
  uint64_t float_out;  // combine's output is the fp32 sum, not rounded
} ubep_call;

enum {
  UBEP_BAD_EXPERT = 1,  // got: the id; expected: its slot
  UBEP_OVER_CAPACITY,   // got: rows that arrived; expected: rows of the tensor
  UBEP_MISMATCH,        // got, expected: the peer's and the finder's signature
  UBEP_CORRUPT,
  UBEP_TIMEOUT,  // got: the nanoseconds waited
  UBEP_PEER_GONE,
  UBEP_INTERRUPTED,
  UBEP_OVER_TOKENS,  // got: the peer's tokens; expected: the layout's most
  UBEP_EXPERT_FULL   // got: one expert's rows; expected: those that the padded layout gives it
};
enum { UBEP_ROUTING, UBEP_HEADERS, UBEP_SUMS, UBEP_BARRIER, UBEP_ROWS };

// A signature has these fields, lowest first: the operation; the format's kind; whether a dispatch is
// weighted, or a combine returns a row for each rank; a supplied format's description; and the call of the
// handle.
enum { UBEP_OPERATION_BITS = 2, UBEP_FORMAT_BITS = 3, UBEP_DESCRIPTION_BITS = 45 };

typedef struct {
  uint32_t kind, phase, operation, finder, peer, unused;
  uint64_t call;
  int64_t got, expected;
  uint32_t silent[UBEP_MAX_RANKS / 32];  // a bit for each rank that a timeout or a gone peer has left unheard
} ubep_fault;

typedef struct ubep_buffer ubep_buffer;

// Runs now and then on a host thread that waits inside a call; a non-zero result abandons the call.
typedef int (*ubep_interrupt)(void);

// Each function that returns int gives 0, or UBEP_ERROR with the text in ubep_error().
// UBEP_FAILED means that a kernel has recorded a fault.
enum { UBEP_ERROR = 1, UBEP_FAILED, UBEP_BUSY };
const char* ubep_error(void);

int ubep_describe(int device, ubep_device* out);
uint64_t ubep_window_bytes(const ubep_plan* plan);
// GPUs and their simulator only: the device memory that a buffer takes for rows on their way.
uint64_t ubep_staging_bytes(const ubep_plan* plan);
// A handle starts with the layout's offsets, as int64, then each slot's expert or -1, and then each local
// slot's row, as int32. With zeros after that, a lone rank's combine sums any rows.
uint64_t ubep_handle_words(uint64_t num_offsets, uint64_t num_slots, uint64_t capacity);

// Set-up is create, exchange the IPC handles, connect, barrier. Where a window must outlive its peers'
// mappings, teardown is synchronise, barrier, disconnect, barrier, destroy.
int ubep_create(const ubep_plan* plan, const ubep_device* devices, int device, ubep_interrupt interrupt,
                ubep_buffer** buffer, ubep_ipc_handle* ipc_handle);
int ubep_connect(ubep_buffer* buffer, const ubep_tables* tables, const ubep_ipc_handle* ipc_handles);
int ubep_disconnect(ubep_buffer* buffer);
void ubep_destroy(ubep_buffer* buffer);

// GPUs only: whether these ranks can map each other's device memory. The steps are begin, exchange the IPC
// handles, try, barrier, end. The try leaves nothing mapped.
typedef struct ubep_trial ubep_trial;
int ubep_begin_trial(const ubep_device* devices, int num_ranks, int rank, int device, ubep_trial** trial,
                     ubep_ipc_handle* ipc_handle);
int ubep_try_mapping(ubep_trial* trial, const ubep_ipc_handle* ipc_handles);
void ubep_end_trial(ubep_trial* trial);

// Maps this rank's lent regions once more, one after the other, so that tensors in them can outlive the
// buffer.
int ubep_map_lent(ubep_buffer* buffer, void** first, uint64_t* bytes);
void ubep_unmap_lent(void* first, uint64_t bytes);

int ubep_launch(ubep_buffer* buffer, const ubep_call* call, uint64_t stream);

// What a wait is for, each with the one before: the calls launched so far, their replays in graphs, and
// whatever ubep_disconnect and ubep_destroy would block on.
enum { UBEP_CALLS, UBEP_REPLAYS, UBEP_RELEASE };
// Neither blocks. ubep_query gives UBEP_BUSY until the latest wait is over, and UBEP_ERROR once the device
// has failed. Any thread may call it.
int ubep_begin_wait(ubep_buffer* buffer, int scope);
int ubep_query(ubep_buffer* buffer);

// Makes a kernel that waits long give up with this kind of fault, UBEP_PEER_GONE or UBEP_INTERRUPTED; 0
// withdraws that. For back ends whose launches do not wait. Any thread may call it.
void ubep_set_abort_flag(ubep_buffer* buffer, int kind, int peer);

// Null while no fault is recorded. Never waits for the device.
const ubep_fault* ubep_find_fault(ubep_buffer* buffer);
// The same for the last wait that has passed `warning_ns`, as the timeout that it would then have been.
const ubep_fault* ubep_find_long_wait(ubep_buffer* buffer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
