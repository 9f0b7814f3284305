// The ops' kernels. They hand their tensors' memory to the engine, and hold the tensors meanwhile.
// All are synchronous, because the C API's asynchronous kernels crash before TensorFlow 2.22.
#include <pthread.h>
#include <stdlib.h>

#include "binding.h"

typedef struct {
  int64_t site, process;
  bool on_gpu; // its tensors are in the GPU's memory
} kernel;

typedef struct {
  TF_Tensor *input, *output;
  int64_t *shape;
} operand;

typedef struct call {
  kernel starter;
  void *started;
  bool gathering; // its results have other shapes than its inputs, and come from the engine
  int count;
  tnt_leaf *leaves;
  int64_t ticket;
  struct call *next;
  operand operands[];
} call;

// Started calls wait here for their finish op, so that a stale ticket is an error and not a crash.
static struct {
  pthread_mutex_t lock;
  call *calls;
  int64_t tickets;
} waiting = {PTHREAD_MUTEX_INITIALIZER, NULL, 0};

void *create_kernel(TF_OpKernelConstruction *construction) {
  kernel *made = calloc(1, sizeof *made);
  TF_Status *status = tf.NewStatus();
  if (made) {
    tf.OpKernelConstruction_GetAttrInt64(construction, "site", &made->site, status);
    tf.OpKernelConstruction_GetAttrInt64(construction, "process", &made->process, status);
  }
  tf.DeleteStatus(status);
  return made;
}

void *create_gpu_kernel(TF_OpKernelConstruction *construction) {
  kernel *made = create_kernel(construction);
  if (made) made->on_gpu = true;
  return made;
}

static void release(void *owner) {
  call *c = owner;
  for (int i = 0; i < c->count; i++) {
    if (c->operands[i].input) tf.DeleteTensor(c->operands[i].input);
    if (c->operands[i].output) tf.DeleteTensor(c->operands[i].output);
    free(c->operands[i].shape);
  }
  free(c);
}

static bool ok(const TF_Status *status) { return tf.GetCode(status) == TF_OK; }

static void bind(call *c, int i, TF_OpKernelContext *context, TF_Status *status) {
  operand *o = &c->operands[i];
  tf.GetInput(context, i, &o->input, status);
  if (!ok(status)) return;
  int ndim = tf.NumDims(o->input), forwarded = -1;
  if (!(o->shape = calloc((size_t)ndim + 1, sizeof *o->shape))) {
    tf.SetStatus(status, TF_RESOURCE_EXHAUSTED, NO_MEMORY);
    return;
  }
  for (int axis = 0; axis < ndim; axis++) o->shape[axis] = tf.Dim(o->input, axis);
  c->leaves[i] = (tnt_leaf){.input = tf.TensorData(o->input), .shape = o->shape, .ndim = ndim};
  if (c->gathering) return;

  // A live handle would keep the input from becoming the output.
  tf.DeleteTensor(o->input);
  o->input = NULL;
  o->output =
      tf.ForwardInputOrAllocateOutput(context, &i, 1, i, o->shape, ndim, &forwarded, status);
  if (!ok(status)) return;
  c->leaves[i].output = tf.TensorData(o->output);
  if (forwarded < 0) tf.GetInput(context, i, &o->input, status);
}

static call *prepare(const kernel *k, TF_OpKernelContext *context, bool gathering,
                     TF_Status *status) {
  int count = tf.NumInputs(context) - 1;
  call *c = calloc(1, sizeof *c + (size_t)count * (sizeof(operand) + sizeof(tnt_leaf)));
  if (!k || !c) {
    tf.SetStatus(status, TF_RESOURCE_EXHAUSTED, NO_MEMORY);
    free(c);
    return NULL;
  }
  c->starter = *k;
  c->gathering = gathering;
  c->count = count;
  c->leaves = (tnt_leaf *)(c->operands + count);
  if (k->process != table->process) tf.SetStatus(status, TF_FAILED_PRECONDITION, FOREIGN_GRAPH);
  for (int i = 0; i < count && ok(status); i++) bind(c, i, context, status);
  if (ok(status)) return c;
  release(c);
  return NULL;
}

static void free_data(void *data, size_t bytes, void *unused) {
  (void)bytes, (void)unused;
  free(data);
}

// Sets output `i`. After a failure it only frees the result.
static void deliver_gathered(call *c, int i, TF_OpKernelContext *context, TF_Status *status) {
  operand *o = &c->operands[i];
  const tnt_leaf *leaf = &c->leaves[i];
  int type = tf.ExpectedOutputDataType(context, i), ndim = leaf->ndim ? leaf->ndim : 1;
  size_t bytes = tf.DataTypeSize(type);
  o->shape[0] = leaf->rows;
  for (int axis = 0; axis < ndim; axis++) bytes *= (size_t)o->shape[axis];
  if (!c->starter.on_gpu) {
    o->output = tf.NewTensor(type, o->shape, ndim, leaf->output, bytes, free_data, NULL);
    if (ok(status)) tf.SetOutput(context, i, o->output, status);
    return;
  }
  if (ok(status)) o->output = tf.AllocateOutput(context, i, type, o->shape, ndim, bytes, status);
  void *target = ok(status) ? tf.TensorData(o->output) : NULL;
  if (table->take(c->starter.site, target, leaf->output, target ? bytes : 0))
    tf.SetStatus(status, TF_ABORTED, "tntcomm could not copy an allgather's result on the GPU");
}

static void finish(call *c, TF_OpKernelContext *context, bool has_outputs, TF_Status *status) {
  static const int CODES[] = {[TNT_RANKS_DISAGREE] = TF_FAILED_PRECONDITION,
                              [TNT_RANKS_LATE] = TF_DEADLINE_EXCEEDED,
                              [TNT_GROUP_ENDED] = TF_ABORTED};
  tnt_report report;
  tnt_outcome outcome = table->finish(c->started, c->leaves, &report);
  if (outcome != TNT_SUCCESS) {
    tf.SetStatus(status, CODES[outcome], report.message ? report.message : NO_MEMORY);
    free(report.message);
  }
  for (int i = 0; i < c->count && outcome == TNT_SUCCESS; i++) {
    if (c->gathering)
      deliver_gathered(c, i, context, status);
    else if (!has_outputs && ok(status))
      tf.SetOutput(context, i, c->operands[i].output, status);
  }
  if (report.buffers_in_use)
    table->hold(c->started, release, c);
  else
    release(c);
}

static void end(TF_OpKernelContext *context, TF_Status *status) {
  if (!ok(status)) tf.OpKernelContext_Failure(context, status);
  tf.DeleteStatus(status);
}

static void compute(const kernel *k, TF_OpKernelContext *context, bool gathering) {
  TF_Status *status = tf.NewStatus();
  call *c = prepare(k, context, gathering, status);
  if (c) {
    c->started = table->start(k->site, c->leaves, false, k->on_gpu);
    finish(c, context, !gathering, status);
  }
  end(context, status);
}

static void start(const kernel *k, TF_OpKernelContext *context, bool gathering) {
  TF_Status *status = tf.NewStatus();
  call *c = prepare(k, context, gathering, status);
  // A gathering call has no buffers yet, but an op must set every output.
  for (int i = 0; c && gathering && i < c->count && ok(status); i++)
    tf.SetOutput(context, i, c->operands[i].input, status);
  TF_Tensor *ticket = NULL;
  if (ok(status))
    ticket = tf.AllocateOutput(context, c->count, TF_INT64, NULL, 0, sizeof(int64_t), status);
  if (ok(status)) {
    c->started = table->start(k->site, c->leaves, true, k->on_gpu);
    pthread_mutex_lock(&waiting.lock);
    c->ticket = *(int64_t *)tf.TensorData(ticket) = ++waiting.tickets;
    c->next = waiting.calls;
    waiting.calls = c;
    pthread_mutex_unlock(&waiting.lock);
    tf.DeleteTensor(ticket);
  } else if (c) {
    release(c);
  }
  end(context, status);
}

static call **find_waiting(int64_t ticket) {
  call **link = &waiting.calls;
  while (*link && (*link)->ticket != ticket) link = &(*link)->next;
  return link;
}

// Returns whether the ticket's finish op would end at once.
EXPORT int tnt_is_done(int64_t ticket) {
  pthread_mutex_lock(&waiting.lock);
  const call *c = *find_waiting(ticket);
  int is_done = !c || table->is_done(c->started);
  pthread_mutex_unlock(&waiting.lock);
  return is_done;
}

static call *redeem(int64_t ticket) {
  pthread_mutex_lock(&waiting.lock);
  call **link = find_waiting(ticket);
  call *c = *link;
  if (c) *link = c->next;
  pthread_mutex_unlock(&waiting.lock);
  return c;
}

void compute_finish(void *k, TF_OpKernelContext *context) {
  (void)k;
  TF_Status *status = tf.NewStatus();
  TF_Tensor *ticket;
  tf.GetInput(context, 0, &ticket, status);
  if (ok(status)) {
    call *c = redeem(*(int64_t *)tf.TensorData(ticket));
    tf.DeleteTensor(ticket);
    if (c)
      finish(c, context, false, status);
    else
      tf.SetStatus(status, TF_FAILED_PRECONDITION, "this tntcomm request was already waited for");
  }
  end(context, status);
}

void compute_in_place(void *k, TF_OpKernelContext *context) { compute(k, context, false); }
void compute_gathering(void *k, TF_OpKernelContext *context) { compute(k, context, true); }
void start_in_place(void *k, TF_OpKernelContext *context) { start(k, context, false); }
void start_gathering(void *k, TF_OpKernelContext *context) { start(k, context, true); }
