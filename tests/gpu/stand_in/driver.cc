// A stand-in for NVIDIA's driver, in host memory. It is no GPU, and says nothing about speed.
//
// It is built against the real cuda.h and runs the real kernels' source. Each stream is a thread
// that dawdles, so work that was not ordered runs out of order. Where the processor has protection
// keys, only those threads can touch device memory; memory that was freed is unmapped.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "stand_in.h"

#define __device__
#define __global__
#define __launch_bounds__(...)
static thread_local struct {
  unsigned x;
} blockIdx, threadIdx;
#include "move.cu"
#include "reduce.cu"

namespace {

// Nothing is destroyed at exit, when the streams' threads may still run.
std::mutex &lock = *new std::mutex;
auto &counts = *new std::map<std::string, long>;
auto &allocations = *new std::map<CUdeviceptr, size_t>;
auto &streams = *new std::set<CUstream>;
std::atomic<int> fault;
const int key = getenv("STAND_IN_UNPROTECTED") ? -1 : pkey_alloc(0, PKEY_DISABLE_ACCESS);
thread_local std::vector<CUcontext> contexts;

using Flag = std::shared_ptr<std::atomic<bool>>;
Flag new_flag() { return std::make_shared<std::atomic<bool>>(false); }
void await(const Flag &flag) {
  while (flag && !*flag) usleep(50);
}

} // namespace

struct CUevent_st {
  Flag latest;
};

struct CUstream_st {
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::function<void()>> tasks;
  bool is_capturing = false;

  CUstream_st() { std::thread(&CUstream_st::run, this).detach(); }

  void run() {
    if (key >= 0) pkey_set(key, 0);
    for (unsigned seed = getpid();;) {
      std::unique_lock held(mutex);
      wake.wait(held, [&] { return !tasks.empty(); });
      auto task = std::move(tasks.front());
      tasks.pop_front();
      held.unlock();
      if (rand_r(&seed) % 8 == 0) usleep(200);
      task();
    }
  }

  void push(std::function<void()> task) {
    std::lock_guard held(mutex);
    tasks.push_back(std::move(task));
    wake.notify_one();
  }

  Flag mark() {
    Flag flag = new_flag();
    push([flag] { *flag = true; });
    return flag;
  }
};

struct CUctx_st {
  int ordinal;
  CUstream default_stream;
};

namespace {

CUstream new_stream() {
  std::lock_guard held(lock);
  return *streams.insert(new CUstream_st).first;
}

CUcontext primary(int ordinal) {
  static auto &made = *new std::map<int, CUcontext>;
  static std::mutex making;
  std::lock_guard held(making);
  if (!made[ordinal]) made[ordinal] = new CUctx_st{ordinal, new_stream()};
  return made[ordinal];
}

CUstream resolve(CUstream stream) {
  static thread_local std::map<CUcontext, CUstream> per_thread;
  if (stream == CU_STREAM_PER_THREAD) {
    CUstream &own = per_thread[contexts.back()];
    return own ? own : own = new_stream();
  }
  return stream && stream != CU_STREAM_LEGACY ? stream : contexts.back()->default_stream;
}

} // namespace

#define CALL                                                                                       \
  stand_in_add(__func__, 1);                                                                       \
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;                                         \
  if (fault) return CUresult(fault.load())
#define ENQUEUE(stream, ...) (resolve(stream)->push([=] { __VA_ARGS__; }), CUDA_SUCCESS)

extern "C" {

void stand_in_add(const char *name, long amount) {
  std::lock_guard held(lock);
  counts[name] += amount;
}

long stand_in_count(const char *name) {
  std::lock_guard held(lock);
  return counts[name];
}

int stand_in_device() { return contexts.empty() ? 0 : contexts.back()->ordinal; }
void stand_in_fail(int error) { fault = error; }
void stand_in_capture(CUstream stream, bool capturing) { stream->is_capturing = capturing; }
int stand_in_sleep(CUstream stream, int microseconds) {
  return ENQUEUE(stream, usleep(microseconds));
}

int stand_in_hold(CUstream stream, volatile int *is_released) {
  return ENQUEUE(stream, while (!*is_released) usleep(200));
}

int stand_in_spoil(CUstream stream, char *memory, size_t bytes) {
  return ENQUEUE(stream, memset(memory, 0xcd, bytes));
}

void stand_in_use(int ordinal) {
  if (!contexts.empty()) contexts.pop_back();
  contexts.push_back(primary(ordinal));
}

// `layout` is the shape, then the target's strides, then the source's.
int stand_in_copy(CUstream stream, char *to, const char *from, long item, int ndim, long *layout) {
  std::vector<long> axes(layout, layout + 3 * ndim);
  long count = 1;
  for (int axis = 0; axis < ndim; axis++) count *= axes[axis];
  return ENQUEUE(
      stream, for (long i = 0; i < count; i++) {
        long to_offset = 0, from_offset = 0;
        for (long axis = ndim - 1, rest = i; axis >= 0; rest /= axes[axis--]) {
          to_offset += rest % axes[axis] * axes[ndim + axis];
          from_offset += rest % axes[axis] * axes[2 * ndim + axis];
        }
        memcpy(to + to_offset, from + from_offset, item);
      });
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

// NVRTC asks any driver that is loaded for this.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "a stand-in's error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *text, int room, CUdevice device) {
  snprintf(text, room, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = primary(device), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext *context) {
  *context = contexts.back();
  return contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  CALL;
  std::vector<Flag> flags;
  {
    std::lock_guard held(lock);
    for (CUstream stream : streams) flags.push_back(stream->mark());
  }
  for (Flag &flag : flags) await(flag);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *, const void *image) {
  CALL;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
  CALL;
  *function = !strcmp(name, "tnt_move_leaves")   ? CUfunction(tnt_move_leaves)
              : !strcmp(name, "tnt_reduce_pair") ? CUfunction(tnt_reduce_pair)
                                                 : nullptr;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void **arguments, void **) {
  CALL;
  if (!blocks) return CUDA_ERROR_INVALID_VALUE;
  std::function<void()> kernel;
  if (function == CUfunction(tnt_move_leaves))
    kernel = std::bind(tnt_move_leaves, *(tnt_move **)arguments[0], *(unsigned *)arguments[1]);
  else
    kernel = std::bind(tnt_reduce_pair, *(tnt_pair *)arguments[0]);
  return ENQUEUE(
      stream, for (blockIdx.x = blocks; blockIdx.x--;) {
        for (threadIdx.x = threads; threadIdx.x--;) kernel();
      });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  CALL;
  return ENQUEUE(stream, function(argument));
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned, int) {
  CALL;
  return *stream = new_stream(), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) {
  CALL;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  CALL;
  return *status = CUstreamCaptureStatus(resolve(stream)->is_capturing), CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  CALL;
  return await(resolve(stream)->mark()), CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  CALL;
  Flag flag = std::atomic_load(&event->latest);
  return ENQUEUE(stream, await(flag));
}

CUresult cuEventCreate(CUevent *event, unsigned) {
  CALL;
  return *event = new CUevent_st, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  CALL;
  return delete event, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  CALL;
  return std::atomic_store(&event->latest, resolve(stream)->mark()), CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  CALL;
  Flag flag = std::atomic_load(&event->latest);
  return !flag || *flag ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// The memory holds junk once the stream gets here.
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
  CALL;
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  if (key >= 0) pkey_mprotect(memory, bytes, PROT_READ | PROT_WRITE, key);
  stand_in_add("bytes", bytes);
  stream = resolve(stream);
  std::lock_guard held(lock);
  *address = CUdeviceptr(memory);
  allocations[*address] = bytes;
  return ENQUEUE(stream, memset(memory, 0xcd, bytes));
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  CALL;
  stream = resolve(stream);
  std::lock_guard held(lock);
  size_t bytes = allocations.at(address);
  allocations.erase(address);
  counts["bytes"] -= bytes;
  return ENQUEUE(stream, munmap((void *)address, bytes));
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
  CALL;
  return *address = aligned_alloc(4096, bytes), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  CALL;
  return free(address), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  CALL;
  return ENQUEUE(stream, memcpy((void *)to, (void *)from, bytes));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  CALL;
  auto staged = std::make_shared<std::string>((const char *)from, bytes);
  return ENQUEUE(stream, memcpy((void *)to, staged->data(), bytes));
}
}
