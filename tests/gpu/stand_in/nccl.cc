// A stand-in for NCCL on one host, built against the real nccl.h. It says nothing about speed.
//
// It is strict where NCCL would hang or corrupt in silence: a send ends only when it has been
// received, and ranks whose calls differ get an error. In non-blocking mode a batch reaches its
// stream only after the caller has polled. In blocking mode, making a communicator waits for the
// peers, and so does the first collective of each kind and size class. A process runs one kernel at
// a time, as a full GPU would, so ranks that launch in different orders hang. Calls in parallel,
// and an exit inside a call, end the process.
//
// Like NCCL, it refuses ranks that share a GPU, its min and max drop NaN, its average multiplies by
// a rounded 1/n, and destroying a communicator waits for the peers to do so.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "stand_in.h"

enum { MOST_RANKS = 8, PIECE_BYTES = 256 << 10, NAPS_IN_CALL = 2500 };

struct Mailbox {
  std::atomic<bool> is_full;
  size_t label; // of the whole message
  char piece[PIECE_BYTES];
};

struct Segment {
  std::atomic<size_t> gpus[MOST_RANKS];
  std::atomic<int> ended, connections[MOST_RANKS];
  Mailbox mailboxes[MOST_RANKS][MOST_RANKS];
};

struct Call {
  enum { SEND, RECEIVE, ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER } kind;
  const char *from;
  char *to;
  size_t bytes;
  int peer;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  size_t label = bytes, done = 0;
};

struct Batch {
  ncclComm *comm;
  CUstream stream;
  std::vector<Call> calls;
};

struct ncclComm {
  Segment *segment;
  std::string path;
  int rank, size;
  bool blocks;
  int polls = 0;
  bool is_connected = false;
  std::set<std::pair<int, bool>> algorithms;
  std::atomic<bool> is_aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
  Batch *unlaunched = nullptr;
};

namespace {

thread_local Batch *open_batch;
std::mutex &kernel_running = *new std::mutex;
std::atomic<int> calls, aborts, endings;
std::atomic<ncclComm *> launching;

void require(bool holds, const char *fault) {
  if (holds) return;
  fprintf(stderr, "NCCL's stand-in: %s\n", fault);
  _exit(70);
}

void begin_call() {
  require(!aborts, "a call came during an abort");
  require(++calls == 1, "two threads called at once");
}

// A batch is one call from its start to its end.
struct InCall {
  InCall() { begin_call(), sched_yield(); }
  ~InCall() { calls--; }
};

__attribute__((destructor)) void at_exit() {
  require(!endings, "the process exits inside ncclCommDestroy or ncclCommAbort");
}

void exchange(ncclComm &comm, std::vector<Call> messages) {
  for (bool is_over = false; !is_over && !comm.is_aborted;) {
    bool moved = false;
    std::set<std::pair<Mailbox *, bool>> busy;
    is_over = !comm.error && !stand_in_count("NCCL stalls");
    for (Call &m : messages) {
      bool sends = m.kind == Call::SEND;
      Mailbox &box =
          comm.segment->mailboxes[sends ? comm.rank : m.peer][sends ? m.peer : comm.rank];
      bool is_full = box.is_full;
      if (m.done > m.bytes) continue;
      if (m.done == m.bytes && !(sends && is_full)) {
        m.done++;
        continue;
      }
      is_over = false;
      if (!busy.insert({&box, sends}).second || is_full == sends || comm.error) continue;
      size_t length = std::min<size_t>(m.bytes - m.done, PIECE_BYTES);
      if (sends) {
        box.label = m.label;
        memcpy(box.piece, m.from + m.done, length);
      } else if (box.label == m.label) {
        memcpy(m.to + m.done, box.piece, length);
      } else {
        comm.error = ncclInvalidUsage;
      }
      m.done += length;
      box.is_full = sends;
      moved = true;
    }
    if (!moved && !is_over) usleep(50);
  }
}

struct Bfloat {
  uint16_t bits;
  Bfloat(float wide = 0) {
    uint32_t all;
    memcpy(&all, &wide, 4);
    bits = wide != wide ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t all = uint32_t(bits) << 16;
    float wide;
    return memcpy(&wide, &all, 4), wide;
  }
};

template <class T, class Wide> void reduce(const Call &call, const char *all, int size) {
  size_t count = call.bytes / sizeof(T);
  for (size_t i = 0; i < count; i++) {
    auto operand = [&](int rank) {
      T given = ((const T *)all)[rank * count + i];
      return call.op == ncclAvg ? T(Wide(given) * Wide(T(1.0 / size))) : given;
    };
    T total = operand(0);
    for (int rank = 1; rank < size; rank++) {
      Wide a = total, b = operand(rank);
      total = call.op == ncclProd  ? a * b
              : call.op == ncclMin ? (b < a || a != a ? b : a)
              : call.op == ncclMax ? (b > a || a != a ? b : a)
                                   : a + b;
    }
    ((T *)call.to)[i] = total;
  }
}

const struct {
  size_t bytes;
  void (*reduce)(const Call &, const char *, int);
} TYPES[] = {{1, reduce<int8_t, int8_t>},   {1, reduce<uint8_t, uint8_t>},
             {4, reduce<int32_t, int32_t>}, {4, reduce<uint32_t, uint32_t>},
             {8, reduce<int64_t, int64_t>}, {8, reduce<uint64_t, uint64_t>},
             {2, reduce<_Float16, float>},  {4, reduce<float, float>},
             {8, reduce<double, double>},   {2, reduce<Bfloat, float>}};

void run_collective(ncclComm &comm, const Call &call) {
  bool broadcasts = call.kind == Call::BROADCAST;
  std::string all(call.bytes * (broadcasts ? 1 : comm.size), 0);
  std::vector<Call> messages;
  size_t label = (((call.bytes * 16 + call.kind) * 16 + call.type) * 16 + call.op) * 16 + call.peer;
  for (int peer = 0; peer < comm.size; peer++) {
    char *place = all.data() + (broadcasts ? 0 : peer * call.bytes);
    const char *from = call.from + (call.kind == Call::REDUCE_SCATTER ? peer * call.bytes : 0);
    if (!broadcasts || comm.rank == call.peer)
      messages.push_back({Call::SEND, from, nullptr, call.bytes, peer, {}, {}, label});
    if (!broadcasts || peer == call.peer)
      messages.push_back({Call::RECEIVE, nullptr, place, call.bytes, peer, {}, {}, label});
  }
  exchange(comm, messages);
  if (call.kind >= Call::BROADCAST)
    memcpy(call.to, all.data(), all.size());
  else if (call.kind != Call::REDUCE || comm.rank == call.peer)
    TYPES[call.type].reduce(call, all.data(), comm.size);
}

void run_batch(void *argument) {
  Batch *batch = (Batch *)argument;
  std::unique_lock held(kernel_running, std::defer_lock);
  while (!batch->comm->is_aborted && !held.try_lock()) usleep(50);
  if (batch->calls[0].kind <= Call::RECEIVE)
    exchange(*batch->comm, batch->calls);
  else
    for (const Call &call : batch->calls) run_collective(*batch->comm, call);
  delete batch;
}

ncclResult_t add(const char *name, ncclComm *comm, CUstream stream, Call call) {
  stand_in_add(name, 1);
  if (!open_batch || !comm->is_connected || comm->unlaunched) return ncclInvalidUsage;
  open_batch->comm = comm;
  open_batch->stream = stream;
  open_batch->calls.push_back(call);
  return ncclSuccess;
}

ncclResult_t poll_connection(ncclComm &comm) {
  std::set<size_t> gpus(comm.segment->gpus, comm.segment->gpus + comm.size);
  if (gpus.count(0)) return ncclInProgress;
  unlink(comm.path.c_str());
  comm.is_connected = gpus.size() == size_t(comm.size);
  return comm.is_connected ? ncclSuccess : ncclInvalidUsage;
}

// After a while a call that waits for a peer disturbs no other, as it only polls a socket.
template <class Condition> void block_until(Condition holds) {
  int naps = 0;
  while (!holds()) {
    if (++naps == NAPS_IN_CALL) calls--;
    usleep(200);
  }
  if (naps >= NAPS_IN_CALL) calls++;
}

void connect_for(ncclComm &comm, const Call &call) {
  if (call.kind <= Call::RECEIVE) return;
  bool has_one_algorithm = call.kind == Call::REDUCE || call.kind == Call::BROADCAST;
  if (!comm.algorithms.insert({call.kind, !has_one_algorithm && call.bytes > 3000}).second) return;
  block_until([&] { return comm.is_aborted || !stand_in_count("NCCL does not connect"); });
  int count = comm.is_aborted ? 0 : ++comm.segment->connections[comm.rank];
  for (int peer = 0; peer < comm.size; peer++)
    block_until([&] { return comm.is_aborted || comm.segment->connections[peer] >= count; });
}

} // namespace

ncclResult_t ncclGetVersion(int *version) {
  return *version = NCCL_VERSION_CODE + stand_in_count("NCCL is newer by"), ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t error) {
  return error == ncclRemoteError ? "remote process exited or there was a network error"
                                  : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t) { return "said the stand-in"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  InCall call;
  snprintf(id->internal, sizeof id->internal, "%u-%d", std::random_device()(), getpid());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  InCall call;
  stand_in_add(__func__, 1);
  require(!launching.load(), "a communicator was made while another was launching");
  CUcontext context;
  cuCtxGetCurrent(&context);
  if (config->magic != 0xcafebeef || !context) return ncclInvalidArgument;
  std::string path = getenv("STAND_IN_FOLDER") + std::string("/") + id.internal;
  int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, sizeof(Segment))) return ncclSystemError;
  void *memory = mmap(nullptr, sizeof(Segment), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *made = new ncclComm{(Segment *)memory, path, rank, size, bool(config->blocking)};
  std::string host = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "";
  block_until([] { return !stand_in_count("NCCL does not start"); });
  (*made)->segment->gpus[rank] = std::hash<std::string>()(host) + stand_in_device();
  stand_in_add(config->blocking ? "blocking communicators" : "non-blocking communicators", 1);
  ncclResult_t state = ncclInProgress;
  if (config->blocking)
    block_until([&] { return (state = poll_connection(**made)) != ncclInProgress; });
  return state;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  InCall call;
  if (stand_in_count("NCCL fails")) comm->error = ncclRemoteError;
  if (comm->unlaunched && ++comm->polls % 2 == 0) {
    cuLaunchHostFunc(comm->unlaunched->stream, run_batch, comm->unlaunched);
    launching = nullptr, comm->unlaunched = nullptr;
  }
  *state = comm->error          ? comm->error.load()
           : comm->unlaunched   ? ncclInProgress
           : comm->is_connected ? ncclSuccess
                                : poll_connection(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  using Clock = std::chrono::steady_clock;
  auto await_peers = [comm](Clock::time_point deadline) {
    while (comm->segment->ended < comm->size && Clock::now() < deadline) usleep(200);
  };
  endings++;
  {
    InCall call; // after this much time it only waits, which disturbs no other call
    comm->segment->ended++;
    await_peers(Clock::now() + std::chrono::milliseconds(100));
  }
  await_peers(Clock::time_point::max());
  usleep(1000 * stand_in_count("milliseconds in ncclCommDestroy"));
  stand_in_add(__func__, 1);
  return endings--, ncclSuccess;
}

// Aborts may overlap, as only another abort can end a kernel that one waits for.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  endings++, aborts++;
  require(!calls, "an abort came during a call");
  stand_in_add(__func__, 1);
  if (launching == comm) launching = nullptr;
  comm->is_aborted = true;
  comm->segment->ended++;
  cuCtxSynchronize(); // as the real one may, when it frees its memory
  usleep(1000 * stand_in_count("milliseconds in ncclCommAbort"));
  return aborts--, endings--, ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  begin_call();
  return open_batch = new Batch, ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  stand_in_add(__func__, 1);
  Batch *batch = open_batch;
  open_batch = nullptr;
  sched_yield();
  if (!batch->calls.empty() && batch->comm->blocks) {
    for (const Call &call : batch->calls) connect_for(*batch->comm, call);
    block_until([] { return !stand_in_count("NCCL sticks"); });
  }
  calls--;
  if (batch->calls.empty()) return delete batch, ncclSuccess;
  if (batch->comm->blocks) return cuLaunchHostFunc(batch->stream, run_batch, batch), ncclSuccess;
  require(!launching.exchange(batch->comm), "two communicators were launching at once");
  return batch->comm->unlaunched = batch, ncclInProgress;
}

#define OPERANDS (const char *)from, (char *)to, TYPES[type].bytes *count

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, comm, stream, {Call::ALLREDUCE, OPERANDS, 0, type, op});
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, comm, stream, {Call::REDUCE, OPERANDS, root, type, op});
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, comm, stream, {Call::REDUCE_SCATTER, OPERANDS, 0, type, op});
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, comm, stream, {Call::BROADCAST, OPERANDS, root});
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, comm, stream, {Call::ALLGATHER, OPERANDS, 0});
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  void *to = nullptr;
  return add(__func__, comm, stream, {Call::SEND, OPERANDS, peer});
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const void *from = nullptr;
  return add(__func__, comm, stream, {Call::RECEIVE, OPERANDS, peer});
}
