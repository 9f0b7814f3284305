// What the programs that run several ranks in one process have in common.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "shared.h"

#define CHECK(condition)                                                                           \
  if (!(condition)) {                                                                              \
    fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                        \
    exit(1);                                                                                       \
  }

// One rank's collective on an array of floats.
typedef struct {
  tnt_span span;
  tnt_transfer transfer;
  tnt_header header;
} call;

static char *new_segment(int size) {
  char *segment = mmap(NULL, tnt_shared_bytes(size), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(segment != MAP_FAILED);
  return segment;
}

static void begin(tnt_shared *shared, call *c, tnt_collective collective, const float *input,
                  float *output, size_t count) {
  size_t bytes = count * sizeof(float);
  uint8_t type = TNT_FLOAT32;
  c->span = (tnt_span){.input = (const char *)input, .output = (char *)output, .bytes = bytes};
  c->span.input_type = c->span.wire_type = c->span.output_type = type;
  c->transfer = (tnt_transfer){
      .collective = collective, .layout = {&c->span, 1, bytes, 0}, .may_regroup = true};
  c->header = (tnt_header){.call = collective, .form = 1 + count};
  tnt_shared_begin(shared, &c->transfer, &c->header);
}
