// Messages between the ranks of a host. A *channel* is a ring of *frames* in shared memory, with
// one writer and one reader. Its pages are made when it is first written, so only the pairs of
// ranks that talk take memory.
//
// Longer data travels in *buffers*, which a frame only names. The reader keeps the buffer, and
// fills it with its own next data, as two ranks trade slots in shared.h.
//
// Each rank also has a *mailbox*, which holds its doorbell and says who has opened a channel to it.
#ifndef TNT_CHANNEL_H
#define TNT_CHANNEL_H

#include "wait.h"

typedef struct {
  tnt_doorbell doorbell;
  int is_closed;      // its owner reads no more
  uint64_t writers[]; // a bit for each rank
} tnt_mailbox;

// One rank's view of a host's mailboxes, which the channels follow in memory.
typedef struct {
  char *memory; // NULL on a host of one rank
  int rank, size;
} tnt_mailboxes;

// It starts at a cache line. The stamp tells it from what an earlier lap has left there.
typedef struct {
  uint32_t stamp;
  uint32_t kind : 8, bytes : 24; // of the payload, which follows
} tnt_frame;

enum { TNT_SKIPPED_FRAME = 0 }; // fills the end of the ring; other kinds are the caller's

typedef struct {
  int64_t consumed;
  int64_t queued;       // messages that the writer has had to queue, written since or not
  int has_writer_ended; // so its memory must no longer be read
  uint32_t returned;    // a bit for each buffer that the reader has given back
} tnt_channel_head;

// One end of a channel. Zeroed, it is not yet open.
typedef struct {
  char *ring;
  tnt_channel_head *head;
  tnt_mailbox *peer;
  size_t bytes;                 // of the ring; a power of two
  size_t position, end_of_room; // counted over all laps
} tnt_channel;

enum { TNT_MOST_BUFFERS = 16 }; // of one channel

// The buffers that this rank holds, of the two channels between it and a peer. Zeroed, it has none.
typedef struct {
  char *memory[2]; // of the lower rank's channel, and of the higher's
  size_t buffer_bytes;
  int per_channel, count, most;
  bool has_own;
  uint32_t *given_back;                  // the peer's `returned`, once this rank has used it
  uint8_t numbers[2 * TNT_MOST_BUFFERS]; // the one that was read last is last
} tnt_stock;

// A host's memory holds both, zeroed. Only that of the mailboxes need be reserved.
size_t tnt_mailboxes_bytes(int size);
size_t tnt_channels_bytes(int size);

// Makes memory that no rank uses any more as good as zeroed.
void tnt_clear_mailboxes(const tnt_mailboxes *mailboxes);

tnt_mailbox *tnt_own_mailbox(const tnt_mailboxes *mailboxes);

// These return false if there is no memory for the channel, or if the peer has not opened it.
bool tnt_open_writer(const tnt_mailboxes *mailboxes, int peer, tnt_channel *channel);
bool tnt_open_reader(const tnt_mailboxes *mailboxes, int peer, tnt_channel *channel);

// Returns a buffer's number, or one of these.
enum { TNT_NO_BUFFER = -1, TNT_NO_MEMORY = -2 };
int tnt_take_buffer(tnt_stock *stock, tnt_channel *outgoing);

// For a buffer that a frame has named, once it has been read.
void tnt_keep_buffer(tnt_stock *stock, tnt_channel *incoming, int number);

void tnt_open_stock(const tnt_mailboxes *mailboxes, int peer, tnt_stock *stock);

static inline char *tnt_buffer(const tnt_stock *stock, int number) {
  size_t place = (size_t)(number % TNT_MOST_BUFFERS);
  return stock->memory[number / TNT_MOST_BUFFERS] + place * stock->buffer_bytes;
}

// Returns the first rank from `first` on that has opened a channel to this one, or -1.
int tnt_next_writer(const tnt_mailboxes *mailboxes, int first);

static inline size_t tnt_longest_payload(const tnt_channel *c) { return c->bytes / 4; }

static inline tnt_frame *tnt_frame_at(const tnt_channel *c, size_t position) {
  return (tnt_frame *)(c->ring + (position & (c->bytes - 1)));
}

static inline uint32_t tnt_stamp(size_t position) { return (uint32_t)(position / TNT_LINE + 1); }

static inline size_t tnt_frame_bytes(size_t payload_bytes) {
  return tnt_round_up(sizeof(tnt_frame) + payload_bytes, TNT_LINE);
}

// One line stays free, as `tnt_commit_frame` may write to it.
static inline bool tnt_has_room(tnt_channel *c, size_t bytes) {
  if (c->position + bytes < c->end_of_room) return true;
  c->end_of_room = (size_t)tnt_load_long(&c->head->consumed) + c->bytes;
  return c->position + bytes < c->end_of_room;
}

// Follow one or more of these with a ring of the peer's doorbell.
static inline void tnt_commit_frame(tnt_channel *c, unsigned kind, size_t bytes) {
  size_t position = c->position;
  c->position += tnt_frame_bytes(bytes);
  tnt_frame *frame = tnt_frame_at(c, position), *next = tnt_frame_at(c, c->position);
  // Old data must not pass for the next frame. Writing there always would cost a cache miss.
  if (__atomic_load_n(&next->stamp, __ATOMIC_RELAXED) == tnt_stamp(c->position))
    __atomic_store_n(&next->stamp, ~tnt_stamp(c->position), __ATOMIC_RELAXED);
  frame->kind = (uint8_t)kind;
  frame->bytes = bytes & 0xffffff;
  __atomic_store_n(&frame->stamp, tnt_stamp(position), __ATOMIC_RELEASE);
}

// Returns where to write a payload, or NULL if the ring is too full.
static inline char *tnt_reserve_frame(tnt_channel *c, size_t bytes) {
  size_t to_end = c->bytes - (c->position & (c->bytes - 1));
  if (tnt_frame_bytes(bytes) > to_end) {
    if (!tnt_has_room(c, to_end)) return NULL;
    tnt_commit_frame(c, TNT_SKIPPED_FRAME, to_end - sizeof(tnt_frame));
  }
  return tnt_has_room(c, tnt_frame_bytes(bytes)) ? (char *)(tnt_frame_at(c, c->position) + 1)
                                                 : NULL;
}

static inline void tnt_consume_frame(tnt_channel *c, const tnt_frame *frame) {
  c->position += tnt_frame_bytes(frame->bytes);
  tnt_store_long(&c->head->consumed, (int64_t)c->position);
}

// Returns the oldest frame that is not yet consumed, or NULL.
static inline const tnt_frame *tnt_next_frame(tnt_channel *c) {
  for (;;) {
    const tnt_frame *frame = tnt_frame_at(c, c->position);
    if (__atomic_load_n(&frame->stamp, __ATOMIC_ACQUIRE) != tnt_stamp(c->position)) return NULL;
    if (frame->kind != TNT_SKIPPED_FRAME) return frame;
    tnt_consume_frame(c, frame);
  }
}

static inline void tnt_count_queued_message(tnt_channel *c) {
  tnt_store_long(&c->head->queued, c->head->queued + 1);
}

static inline int64_t tnt_queued_messages(const tnt_channel *c) {
  return tnt_load_long(&c->head->queued);
}

// The fences order these against all writes after the first, and all reads before the second.
static inline void tnt_end_writing(tnt_channel *c) {
  tnt_store(&c->head->has_writer_ended, true);
  atomic_thread_fence(memory_order_seq_cst);
}

static inline bool tnt_has_writer_ended(const tnt_channel *c) {
  atomic_thread_fence(memory_order_seq_cst);
  return tnt_load(&c->head->has_writer_ended);
}

#endif
