#define _GNU_SOURCE
#include "channel.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum {
  HEAD_BYTES = TNT_APART,
  LONGEST_RING_BYTES = 1 << 20,
  SHORTEST_RING_BYTES = 16 << 10,
  ALL_RINGS_BYTES = 2 << 20, // to one rank, if all others write to it
  LONGEST_BUFFER_BYTES = 64 << 10,
  FEWEST_BUFFERS = 4,
};

static size_t mailbox_bytes(int size) {
  return tnt_round_up(sizeof(tnt_mailbox) + tnt_divide_up((size_t)size, 64) * 8, HEAD_BYTES);
}

static size_t ring_bytes(int size) {
  size_t bytes = LONGEST_RING_BYTES;
  while (bytes > SHORTEST_RING_BYTES && bytes * (size_t)size > ALL_RINGS_BYTES) bytes /= 2;
  return bytes;
}

size_t tnt_mailboxes_bytes(int size) { return size > 1 ? (size_t)size * mailbox_bytes(size) : 0; }

// A channel's buffers follow its ring, and are half as long in all.
static size_t channel_bytes(int size) { return HEAD_BYTES + ring_bytes(size) / 2 * 3; }

size_t tnt_channels_bytes(int size) {
  return (size_t)size * (size_t)(size - 1) * channel_bytes(size);
}

static tnt_mailbox *mailbox_of(const tnt_mailboxes *m, int rank) {
  return (tnt_mailbox *)(m->memory + (size_t)rank * mailbox_bytes(m->size));
}

tnt_mailbox *tnt_own_mailbox(const tnt_mailboxes *m) { return mailbox_of(m, m->rank); }

static tnt_channel end_of(const tnt_mailboxes *m, int writer, int reader) {
  size_t index = (size_t)writer * (size_t)(m->size - 1) + (size_t)(reader - (reader > writer));
  size_t bytes = ring_bytes(m->size);
  char *head = m->memory + tnt_mailboxes_bytes(m->size) + index * channel_bytes(m->size);
  tnt_mailbox *peer = mailbox_of(m, m->rank == writer ? reader : writer);
  return (tnt_channel){head + HEAD_BYTES, (tnt_channel_head *)head, peer, bytes, 0, bytes};
}

// This turns a full file system into an error, not a later SIGBUS. It needs Linux 5.14.
static bool make_pages(char *start, size_t bytes) {
  size_t into_page = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
  return !madvise(start - into_page, into_page + bytes, MADV_POPULATE_WRITE) ||
         (errno != EFAULT && errno != ENOMEM);
}

bool tnt_open_writer(const tnt_mailboxes *m, int peer, tnt_channel *channel) {
  tnt_channel end = end_of(m, m->rank, peer);
  if (!make_pages((char *)end.head, HEAD_BYTES + end.bytes)) return false;
  __atomic_fetch_or(&end.peer->writers[m->rank / 64], 1ull << m->rank % 64, __ATOMIC_SEQ_CST);
  *channel = end;
  return true;
}

static uint64_t writers_from(const tnt_mailboxes *m, int first) {
  return __atomic_load_n(&tnt_own_mailbox(m)->writers[first / 64], __ATOMIC_ACQUIRE) >> first % 64;
}

bool tnt_open_reader(const tnt_mailboxes *m, int peer, tnt_channel *channel) {
  if (!(writers_from(m, peer) & 1)) return false;
  *channel = end_of(m, peer, m->rank);
  return true;
}

int tnt_next_writer(const tnt_mailboxes *m, int first) {
  for (; first < m->size; first += 64 - first % 64) {
    uint64_t bits = writers_from(m, first);
    if (bits) return first + __builtin_ctzll(bits);
  }
  return -1;
}

// Beyond a ring's first frame, the writer sees to it that no old data passes for a frame.
void tnt_clear_mailboxes(const tnt_mailboxes *m) {
  for (tnt_mailboxes reader = {m->memory, 0, m->size}; reader.rank < m->size; reader.rank++)
    for (int writer = -1; (writer = tnt_next_writer(&reader, writer + 1)) >= 0;)
      memset(end_of(&reader, writer, reader.rank).head, 0, HEAD_BYTES + sizeof(tnt_frame));
  memset(m->memory, 0, tnt_mailboxes_bytes(m->size));
}

void tnt_open_stock(const tnt_mailboxes *m, int peer, tnt_stock *stock) {
  size_t ring = ring_bytes(m->size);
  stock->memory[m->rank > peer] = end_of(m, m->rank, peer).ring + ring;
  stock->memory[m->rank < peer] = end_of(m, peer, m->rank).ring + ring;
  stock->buffer_bytes = tnt_min(ring / 2 / FEWEST_BUFFERS, LONGEST_BUFFER_BYTES);
  stock->per_channel = (int)(ring / 2 / stock->buffer_bytes);
  // So the peer always gets back half of its own.
  stock->most = stock->per_channel / 2;
}

static void collect(tnt_stock *stock, uint32_t *returned) {
  if (!__atomic_load_n(returned, __ATOMIC_RELAXED)) return;
  for (uint32_t bits = __atomic_exchange_n(returned, 0, __ATOMIC_ACQUIRE); bits; bits &= bits - 1)
    stock->numbers[stock->count++] = (uint8_t)__builtin_ctz(bits);
}

int tnt_take_buffer(tnt_stock *stock, tnt_channel *outgoing) {
  if (!stock->has_own) {
    char *own = outgoing->ring + outgoing->bytes;
    if (!make_pages(own, outgoing->bytes / 2)) return TNT_NO_MEMORY;
    for (int place = stock->per_channel; place--;)
      stock->numbers[stock->count++] =
          (uint8_t)((own == stock->memory[1]) * TNT_MOST_BUFFERS + place);
    stock->most += stock->per_channel;
    stock->has_own = true;
  }
  if (!stock->count) collect(stock, &outgoing->head->returned);
  // The peer looks for those only once it has used up all of its own.
  if (!stock->count && stock->given_back) collect(stock, stock->given_back);
  return stock->count ? stock->numbers[--stock->count] : TNT_NO_BUFFER;
}

void tnt_keep_buffer(tnt_stock *stock, tnt_channel *incoming, int number) {
  stock->numbers[stock->count++] = (uint8_t)number;
  while (stock->count > stock->most) {
    stock->given_back = &incoming->head->returned;
    __atomic_fetch_or(stock->given_back, 1u << stock->numbers[0], __ATOMIC_RELEASE);
    memmove(stock->numbers, stock->numbers + 1, (size_t)--stock->count);
  }
}
