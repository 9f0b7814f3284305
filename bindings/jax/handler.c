// The handler that XLA calls for each of tntcomm's calls in a function that JAX has compiled.
//
// Its operands and its results are a token, which only orders the calls, and then the leaves.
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

static xla_error *run_collective(const xla_call_frame *frame, tnt_leaf *leaves) {
  // Only an alltoall reads this leaf, which says that it has no splits, and gets its counts.
  tnt_leaf *counts = &leaves[frame->operands.count - 1];
  *counts = (tnt_leaf){0};
  bind(leaves, &frame->operands, &frame->results);
  void *started = table->start(site_in(frame, SITE), leaves, false, false);
  xla_error *error = finish(frame, started, leaves, NULL);
  free(counts->output);
  return error;
}

// Both halves start before either waits, so that ranks in a ring never deadlock.
static xla_error *run_sendrecv(const xla_call_frame *frame, tnt_leaf *sent) {
  tnt_leaf *received = sent + frame->operands.count;
  int64_t send = site_in(frame, SEND), receive = site_in(frame, SITE);
  bind(sent, &frame->operands, &frame->operands);
  bind(received, &frame->results, &frame->results);
  void *sending = send < 0 ? NULL : table->start(send, sent, false, false);
  void *receiving = receive < 0 ? NULL : table->start(receive, received, false, false);
  xla_error *error = receive < 0 ? NULL : finish(frame, receiving, received, NULL);
  return send < 0 ? error : finish(frame, sending, sent, error);
}

static xla_error *handle(xla_call_frame *frame,
                         xla_error *(*run)(const xla_call_frame *, tnt_leaf *)) {
  const xla_extension *extension = frame->head.extension;
  if (extension && extension->type == XLA_METADATA) {
    xla_version *version = &extension->metadata->version;
    *version = (xla_version){{sizeof *version, NULL}, XLA_MAJOR, XLA_MINOR};
    extension->metadata->traits = 0;
    return NULL;
  }
  size_t count = (size_t)(frame->operands.count + frame->results.count);
  tnt_leaf few[FEW_LEAVES], *leaves = count <= FEW_LEAVES ? few : malloc(count * sizeof *leaves);
  if (!leaves) return fail(frame, XLA_RESOURCE_EXHAUSTED, NO_MEMORY);
  xla_error *error = run(frame, leaves);
  if (leaves != few) free(leaves);
  return error;
}

EXPORT xla_error *tnt_collective(xla_call_frame *frame) { return handle(frame, run_collective); }
EXPORT xla_error *tnt_sendrecv(xla_call_frame *frame) { return handle(frame, run_sendrecv); }

// Returns whether the table is the one that this file was built for.
EXPORT int tnt_use_table(const tnt_table *offered) {
  table = offered;
  return offered->version == TNT_TABLE_VERSION;
}
