// A stand-in for NVIDIA's driver, in host memory. It is no GPU, and says nothing about speed.
//
// It is built against the real cuda.h and runs the real kernels' source. Each stream is a thread
// that dawdles, so work that was not ordered runs out of order. Where the processor has protection
// keys, only those threads can touch device memory; memory that was freed is unmapped.
//
// As in CUDA, only memory from cuMemAlloc can be exported, only another process can map it, and it
// must then not be freed. While a graph is captured, a query or an allocation breaks the capture
// unless its thread's mode is relaxed, and so does work on the default stream.
#include <cuda.h>
#include <fcntl.h>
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
#include "spoil.cu"

namespace {

struct Export {
  int process, file, device;
  size_t bytes;
  bool is_exported;
};

// Nothing is destroyed at exit, when the streams' threads may still run.
std::mutex &lock = *new std::mutex;
auto &counts = *new std::map<std::string, long>;
auto &allocations = *new std::map<CUdeviceptr, size_t>;
auto &pinned = *new std::map<CUdeviceptr, size_t>;
auto &streams = *new std::set<CUstream>;
auto &exportable = *new std::map<CUdeviceptr, Export>;
std::atomic<int> fault, captures;
std::atomic<bool> is_capture_broken;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
const int key = getenv("STAND_IN_UNPROTECTED") ? -1 : pkey_alloc(0, PKEY_DISABLE_ACCESS);
const int lag = getenv("STAND_IN_LAG") ? atoi(getenv("STAND_IN_LAG")) : 200; // in microseconds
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
      if (rand_r(&seed) % 8 == 0) usleep(lag);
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
  if (stream && stream != CU_STREAM_LEGACY) return stream;
  if (captures) is_capture_broken = true;
  return contexts.back()->default_stream;
}

// Tests can then tell whether data has gone through the host.
void count_if_pinned(const void *address, size_t bytes) {
  std::lock_guard held(lock);
  auto after = pinned.upper_bound(CUdeviceptr(address));
  if (after != pinned.begin() && (--after)->first + after->second > CUdeviceptr(address))
    counts["bytes through the host"] += bytes;
}

void move_leaves(const tnt_move *moves, unsigned count) {
  for (unsigned i = 0; i < count && !blockIdx.x && !threadIdx.x; i++) {
    count_if_pinned(moves[i].source, moves[i].count);
    count_if_pinned(moves[i].target, moves[i].count);
  }
  tnt_move_leaves(moves, count);
}

void *map_device_memory(size_t bytes, int file) {
  int sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing, file, 0);
  if (memory == MAP_FAILED) return nullptr;
  if (key >= 0) pkey_mprotect(memory, bytes, PROT_READ | PROT_WRITE, key);
  return memory;
}

} // namespace

#define CALL                                                                                       \
  stand_in_add(__func__, 1);                                                                       \
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;                                         \
  if (fault) return CUresult(fault.load())
#define UNSAFE_CALL                                                                                \
  CALL;                                                                                            \
  if (captures && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)                                  \
  return is_capture_broken = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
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

int stand_in_capture(CUstream stream, bool capturing) {
  stream->is_capturing = capturing;
  captures += capturing ? 1 : -1;
  return is_capture_broken.exchange(false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

int stand_in_sleep(CUstream stream, int microseconds) {
  return ENQUEUE(stream, usleep(microseconds));
}

int stand_in_hold(CUstream stream, volatile int *is_released) {
  return ENQUEUE(stream, while (!*is_released) usleep(200));
}

int stand_in_spoil(CUstream stream, char *memory, size_t bytes) {
  if (captures) return CUDA_SUCCESS; // a real pool does no work here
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

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  UNSAFE_CALL;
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
  *function = !strcmp(name, "tnt_move_leaves")     ? CUfunction(tnt_move_leaves)
              : !strcmp(name, "tnt_fold_operands") ? CUfunction(tnt_fold_operands)
              : !strcmp(name, "tnt_spoil_results") ? CUfunction(tnt_spoil_results)
                                                   : nullptr;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void **arguments, void **) {
  CALL;
  if (!blocks) return CUDA_ERROR_INVALID_VALUE;
  std::function<void()> kernel;
  if (function == CUfunction(tnt_move_leaves))
    kernel = std::bind(move_leaves, *(tnt_move **)arguments[0], *(unsigned *)arguments[1]);
  else if (function == CUfunction(tnt_fold_operands))
    kernel = std::bind(tnt_fold_operands, *(tnt_fold *)arguments[0]);
  else
    kernel = std::bind(tnt_spoil_results, *(tnt_results *)arguments[0]);
  stand_in_add(function == CUfunction(tnt_spoil_results) ? "spoilers" : "kernels", 1);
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
  UNSAFE_CALL;
  Flag flag = std::atomic_load(&event->latest);
  return !flag || *flag ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// The memory holds junk once the stream gets here.
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
  CALL;
  if (!resolve(stream)->is_capturing) {
    UNSAFE_CALL;
  }
  void *memory = map_device_memory(bytes, -1);
  if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
  stand_in_add("bytes", bytes);
  stream = resolve(stream);
  std::lock_guard held(lock);
  *address = CUdeviceptr(memory);
  allocations[*address] = bytes;
  return ENQUEUE(stream, memset(memory, 0xcd, bytes));
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
  CALL;
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    return CUDA_ERROR_INVALID_VALUE;
  return *pool = CUmemoryPool(primary(properties->location.id)), CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void *) { return CUDA_SUCCESS; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  CALL;
  if (pool != CUmemoryPool(contexts.back())) return CUDA_ERROR_INVALID_VALUE;
  return cuMemAllocAsync(address, bytes, stream);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  UNSAFE_CALL;
  if (stand_in_count("cuMemAlloc lacks memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  int file = memfd_create("device memory", MFD_CLOEXEC);
  if (ftruncate(file, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = CUdeviceptr(map_device_memory(bytes, file));
  std::lock_guard held(lock);
  exportable[*address] = {getpid(), file, stand_in_device(), bytes, false};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  UNSAFE_CALL;
  std::lock_guard held(lock);
  Export freed = exportable.at(address);
  if (freed.is_exported) abort();
  exportable.erase(address);
  return munmap((void *)address, freed.bytes), close(freed.file), CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
  CALL;
  if (stand_in_count("IPC cannot export")) return CUDA_ERROR_NOT_SUPPORTED;
  std::lock_guard held(lock);
  if (!exportable.count(address)) return CUDA_ERROR_INVALID_VALUE;
  exportable[address].is_exported = true;
  return memcpy(handle, &exportable[address], sizeof(Export)), CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned) {
  UNSAFE_CALL;
  Export peers;
  memcpy(&peers, &handle, sizeof peers);
  if (peers.process == getpid() || peers.device != stand_in_device())
    return CUDA_ERROR_INVALID_CONTEXT;
  std::string path = "/proc/" + std::to_string(peers.process) + "/fd/" + std::to_string(peers.file);
  int file = stand_in_count("IPC cannot map") ? -1 : open(path.c_str(), O_RDWR);
  if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
  *address =
      CUdeviceptr(map_device_memory(peers.bytes, stand_in_count("IPC maps zeros") ? -1 : file));
  return close(file), CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  UNSAFE_CALL;
  stream = resolve(stream);
  std::lock_guard held(lock);
  size_t bytes = allocations.at(address);
  allocations.erase(address);
  counts["bytes"] -= bytes;
  return ENQUEUE(stream, munmap((void *)address, bytes));
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
  UNSAFE_CALL;
  *address = memset(aligned_alloc(4096, (bytes + 4095) / 4096 * 4096), 0xcd, bytes);
  std::lock_guard held(lock);
  pinned[CUdeviceptr(*address)] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  UNSAFE_CALL;
  std::lock_guard held(lock);
  pinned.erase(CUdeviceptr(address));
  return free(address), CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  CALL;
  count_if_pinned((void *)to, bytes);
  count_if_pinned((void *)from, bytes);
  return ENQUEUE(stream, memcpy((void *)to, (void *)from, bytes));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  CALL;
  stand_in_add("bytes uploaded", bytes);
  auto staged = std::make_shared<std::string>((const char *)from, bytes);
  return ENQUEUE(stream, memcpy((void *)to, staged->data(), bytes));
}
}
