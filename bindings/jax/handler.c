// The handlers that XLA calls for each of tntcomm's calls in a function that JAX has compiled.
//
// A call's operands and its results are a token, which only orders the calls, and then the leaves.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>

#include "table.h"
#include "xla_ffi.h"

#define EXPORT __attribute__((visibility("default")))
#define NO_MEMORY "tntcomm ran out of memory"

// The attributes. A sendrecv has a site for each half, and -1 for one that it skips.
enum {
  ADVICE, // ends the message if the ranks disagree
  SEND,   // the site that sends the operands
  SITE    // the site that fills the results
};
enum { FEW_LEAVES = 16 };

// Where XLA has the leaves of a call on a GPU. A call on the host has none.
typedef struct {
  int ordinal;
  void *stream;
} gpu_place;

typedef xla_error *(*runner)(const xla_call_frame *, const gpu_place *, tnt_leaf *);

static const tnt_table *table;

static xla_error *fail(const xla_call_frame *frame, int code, const char *message) {
  xla_error_arguments arguments = {{sizeof arguments, NULL}, message, code};
  return frame->api->create_error(&arguments);
}

static int64_t site_in(const xla_call_frame *frame, int attribute) {
  return *(const int64_t *)((const xla_scalar *)frame->attributes.values[attribute])->value;
}

static void bind(tnt_leaf *leaves, const xla_buffers *inputs, const xla_buffers *outputs) {
  for (int64_t i = 1; i < inputs->count; i++) {
    const xla_buffer *input = inputs->buffers[i];
    void *output = outputs->buffers[i]->data;
    // An empty result may have no address, and NULL would ask the engine for memory.
    leaves[i - 1] =
        (tnt_leaf){input->data, output ? output : leaves, input->shape, (int)input->ndim, 0, true};
  }
}

static void *start(int64_t site, const gpu_place *gpu, const tnt_leaf *leaves) {
  return gpu ? table->start_on_stream(site, leaves, gpu->ordinal, gpu->stream)
             : table->start(site, leaves, false, false);
}

// Waits for a call. Returns the `earlier` error if there is one, or else the call's own.
static xla_error *finish(const xla_call_frame *frame, void *started, tnt_leaf *leaves,
                         xla_error *earlier) {
  static const int CODES[] = {[TNT_RANKS_DISAGREE] = XLA_FAILED_PRECONDITION,
                              [TNT_RANKS_LATE] = XLA_DEADLINE_EXCEEDED,
                              [TNT_GROUP_ENDED] = XLA_ABORTED};
  tnt_report report;
  tnt_outcome outcome = table->finish(started, leaves, &report);
  if (outcome == TNT_SUCCESS) return earlier;
  const xla_text *advice = frame->attributes.values[ADVICE];
  int advised = outcome == TNT_RANKS_DISAGREE ? (int)advice->length : 0;
  char *message;
  if (!report.message || asprintf(&message, "%s%.*s", report.message, advised, advice->text) < 0)
    message = NULL;
  xla_error *error = earlier ? earlier : fail(frame, CODES[outcome], message ? message : NO_MEMORY);
  free(message);
  free(report.message);
  return error;
}

static xla_error *run_collective(const xla_call_frame *frame, const gpu_place *gpu,
                                 tnt_leaf *leaves) {
  // Only an alltoall reads this leaf, which says that it has no splits, and gets its counts.
  tnt_leaf *counts = &leaves[frame->operands.count - 1];
  *counts = (tnt_leaf){0};
  bind(leaves, &frame->operands, &frame->results);
  void *started = start(site_in(frame, SITE), gpu, leaves);
  xla_error *error = finish(frame, started, leaves, NULL);
  free(counts->output);
  return error;
}

// Both halves start before either waits, so that ranks in a ring never deadlock.
static xla_error *run_sendrecv(const xla_call_frame *frame, const gpu_place *gpu, tnt_leaf *sent) {
  tnt_leaf *received = sent + frame->operands.count;
  int64_t send = site_in(frame, SEND), receive = site_in(frame, SITE);
  bind(sent, &frame->operands, &frame->operands);
  bind(received, &frame->results, &frame->results);
  void *sending = send < 0 ? NULL : start(send, gpu, sent);
  void *receiving = receive < 0 ? NULL : start(receive, gpu, received);
  xla_error *error = receive < 0 ? NULL : finish(frame, receiving, received, NULL);
  return send < 0 ? error : finish(frame, sending, sent, error);
}

static xla_error *find_place(const xla_call_frame *frame, gpu_place *gpu) {
  xla_stream_arguments stream = {{sizeof stream, NULL}, frame->context, NULL};
  xla_ordinal_arguments ordinal = {{sizeof ordinal, NULL}, frame->context, 0};
  xla_error *error = frame->api->get_stream(&stream);
  if (!error) error = frame->api->get_ordinal(&ordinal);
  *gpu = (gpu_place){ordinal.ordinal, stream.stream};
  return error;
}

static xla_error *handle(xla_call_frame *frame, runner run, bool on_gpu) {
  const xla_extension *extension = frame->head.extension;
  if (extension && extension->type == XLA_METADATA) {
    xla_version *version = &extension->metadata->version;
    *version = (xla_version){{sizeof *version, NULL}, XLA_MAJOR, XLA_MINOR};
    // A command buffer would replay a call's work on the GPU without the ranks' agreement.
    extension->metadata->traits = 0;
    return NULL;
  }
  gpu_place gpu;
  xla_error *error = on_gpu ? find_place(frame, &gpu) : NULL;
  if (error) return error;
  size_t count = (size_t)(frame->operands.count + frame->results.count);
  tnt_leaf few[FEW_LEAVES], *leaves = count <= FEW_LEAVES ? few : malloc(count * sizeof *leaves);
  if (!leaves) return fail(frame, XLA_RESOURCE_EXHAUSTED, NO_MEMORY);
  error = run(frame, on_gpu ? &gpu : NULL, leaves);
  if (leaves != few) free(leaves);
  return error;
}

EXPORT xla_error *tnt_collective(xla_call_frame *frame) {
  return handle(frame, run_collective, false);
}
EXPORT xla_error *tnt_sendrecv(xla_call_frame *frame) { return handle(frame, run_sendrecv, false); }
EXPORT xla_error *tnt_collective_cuda(xla_call_frame *frame) {
  return handle(frame, run_collective, true);
}
EXPORT xla_error *tnt_sendrecv_cuda(xla_call_frame *frame) {
  return handle(frame, run_sendrecv, true);
}

// Returns whether the table is the one that this file was built for.
EXPORT int tnt_use_table(const tnt_table *offered) {
  table = offered;
  return offered->version == TNT_TABLE_VERSION;
}
