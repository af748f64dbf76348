// A stand-in for libcuda.so.1 that runs oxcl's kernels on the CPU, so that machines with no GPU can test
// the device executor. It says nothing of speed, of the GPU's memory model, or of the real driver.
//
// All streams of one priority share a queue, and with CUDA_DEVICE_MAX_CONNECTIONS=1 all streams do. Real streams
// may too, so this is the worst case for deadlocks.
// EMULATED_GPUS sets the number of GPUs; GPUs 2k and 2k+1 have peer access to each other.

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// A kernel runs block after block, each with one thread.
static thread_local struct { unsigned x; } threadIdx{0}, blockDim{1}, blockIdx, gridDim;
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __shared__ static thread_local
#define __syncthreads()
#define __syncthreads_or(flag) (flag)
#define __syncwarp()
#define __threadfence()
#define __threadfence_system() std::atomic_thread_fence(std::memory_order_seq_cst)

static unsigned atomicInc(unsigned* word, unsigned most) { return std::exchange(*word, *word < most ? *word + 1 : 0); }
template <class T>
static T atomicCAS(T* word, T expected, T value) { return std::exchange(*word, *word == expected ? value : *word); }

static float from_half(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }
static unsigned to_half(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

#include "../crates/oxcl-cuda/kernels/kernels.cu"

namespace {

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600 };

struct Stream {
  long context;
  u64 id, last_task;
  int queue;
  bool capturing;
};

struct WordOp {
  int operation;
  u64 address, value, flags, padding[2];
};

struct RowCopy {
  struct {
    u64 unused[4];
    char* address;
    u64 array, pitch;
  } from, into;
  size_t width, height;
};

struct Range {
  size_t bytes;
  int device;  // -1 for pinned host memory
  u64 id;
};

struct Event {
  u64 task;
  int queue;
  // Null unless it is timed.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct Queue {
  std::deque<std::function<void()>> tasks;
  u64 queued = 0, finished = 0;
};

struct Gpu {
  std::mutex mutex;
  std::condition_variable changed;
  Queue queues[2];
  u64 streams = 0, allocations = 0;
  Stream default_stream{};
  std::map<u64, Range> memory;
  std::map<u64, size_t> created;

  Gpu() {
    for (Queue& queue : queues) std::thread([&, this] { work(queue); }).detach();
  }

  void work(Queue& queue) {
    for (std::unique_lock lock(mutex);; queue.finished++, changed.notify_all()) {
      changed.wait(lock, [&] { return !queue.tasks.empty(); });
      auto task = std::move(queue.tasks.front());
      queue.tasks.pop_front();
      lock.unlock(), task(), lock.lock();
    }
  }
};

Gpu& gpu() {
  static Gpu* only = new Gpu;
  return *only;
}

// A context is its GPU's ordinal plus 1.
thread_local long contexts[16], depth;

Stream& named(Stream* stream) { return u64(stream) > 2 ? *stream : gpu().default_stream; }

int enqueue(Stream* stream, std::function<void()> task) {
  if (!depth) return INVALID_CONTEXT;
  std::unique_lock lock(gpu().mutex);
  Queue& queue = gpu().queues[named(stream).queue];
  // As in the real driver, a full queue makes the thread wait.
  gpu().changed.wait(lock, [&] { return queue.tasks.size() < 1024; });
  queue.tasks.push_back(std::move(task));
  named(stream).last_task = ++queue.queued;
  gpu().changed.notify_all();
  return 0;
}

int wait_for(int queue, const u64& counter) {
  std::unique_lock lock(gpu().mutex);
  gpu().changed.wait(lock, [queue, task = counter] { return gpu().queues[queue].finished >= task; });
  return 0;
}

int wait_for_all() { return wait_for(0, gpu().queues[0].queued) | wait_for(1, gpu().queues[1].queued); }

template <class Argument>
Argument argument_of(void (*)(Argument));

// The handle of a kernel is the function that launches it.
using Function = int(u32 blocks, Stream* stream, void* argument);

template <auto kernel>
int launch(u32 blocks, Stream* stream, void* argument) {
  return enqueue(stream, [=, copy = *(decltype(argument_of(kernel))*)argument] {
    for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) kernel(copy);
  });
}

void remember(u64 address, size_t bytes, bool pinned = false) {
  std::lock_guard lock(gpu().mutex);
  gpu().memory[address] = {bytes, pinned ? -1 : int(contexts[depth - 1] - 1), ++gpu().allocations};
}

void forget(u64 address) {
  std::lock_guard lock(gpu().mutex);
  gpu().memory.erase(address);
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12000, 0; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the emulated driver", 0; }
int cuDeviceGetCount(int* count) { return *count = getenv("EMULATED_GPUS") ? atoi(getenv("EMULATED_GPUS")) : 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "emulated GPU"), 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, device + 1, 16), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 7 : 1, 0; }
int cuDeviceCanAccessPeer(int* can, int device, int peer) { return *can = (device ^ peer) == 1, 0; }
int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = device + 1, 0; }
int cuCtxPushCurrent_v2(long context) { return contexts[depth++] = context, 0; }
int cuCtxPopCurrent_v2(long* context) { return depth ? *context = contexts[--depth], 0 : INVALID_CONTEXT; }
int cuCtxGetCurrent(long* context) { return *context = depth ? contexts[depth - 1] : 0, 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuCtxGetDevice(int* device) { return depth ? *device = contexts[depth - 1] - 1, 0 : INVALID_CONTEXT; }
int cuModuleLoadData(void** module, const void*) { return *module = nullptr, wait_for_all(); }
int cuFuncGetAttribute(int* value, int, void*) { return *value = 1024, 0; }

int cuModuleGetFunction(Function** function, void*, const char* name) {
#define NAMED(kernel) if (!strcmp(name, #kernel)) return *function = launch<kernel>, 0;
#define TYPED(kernel, ...) NAMED(kernel) NAMED(kernel##_joint)
  FOR_TYPES(TYPED) NAMED(oxcl_copy) NAMED(oxcl_copy_as_told) NAMED(oxcl_settle) NAMED(oxcl_scatter) NAMED(oxcl_unpack)
  return NOT_FOUND;
}

int cuLaunchKernel(Function* function, u32 blocks, u32, u32, u32, u32, u32, u32, Stream* stream, void** arguments, void**) {
  return function(blocks, stream, arguments[0]);
}

int cuStreamCreateWithPriority(Stream** stream, unsigned, int priority) {
  if (!depth) return INVALID_CONTEXT;
  std::lock_guard lock(gpu().mutex);
  const char* connections = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  const bool urgent = priority < 0 && !(connections && atoi(connections) == 1);
  return *stream = new Stream{contexts[depth - 1], ++gpu().streams, 0, urgent, false}, 0;
}

int cuStreamDestroy_v2(Stream* stream) { return delete stream, 0; }
int cuStreamGetCtx(Stream* stream, long* context) { return u64(stream) > 2 ? *context = stream->context, 0 : cuCtxGetCurrent(context); }
int cuStreamGetFlags(Stream* stream, unsigned* flags) { return *flags = u64(stream) > 2, 0; }
int cuStreamGetId(Stream* stream, u64* id) { return *id = named(stream).id, 0; }
int cuStreamBeginCapture_v2(Stream* stream, int) { return stream->capturing = true, 0; }
int cuStreamEndCapture(Stream* stream, void**) { return stream->capturing = false, 0; }
int cuStreamIsCapturing(Stream* stream, int* status) { return *status = named(stream).capturing, 0; }
int cuStreamSynchronize(Stream* stream) { return wait_for(named(stream).queue, named(stream).last_task); }

int cuStreamQuery(Stream* stream) {
  std::lock_guard lock(gpu().mutex);
  return gpu().queues[named(stream).queue].finished >= named(stream).last_task ? 0 : NOT_READY;
}

int cuEventCreate(Event** event, unsigned flags) {
  if (!depth) return INVALID_CONTEXT;
  return *event = new Event{0, 0, flags & 2 ? nullptr : std::make_shared<std::chrono::steady_clock::time_point>()}, 0;
}

int cuEventDestroy_v2(Event* event) { return delete event, 0; }

int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return enqueue(stream, [queue = event->queue, task = event->task] { wait_for(queue, task); });
}

int cuEventRecord(Event* event, Stream* stream) {
  if (event->time) enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  std::lock_guard lock(gpu().mutex);
  return event->queue = named(stream).queue, event->task = named(stream).last_task, 0;
}

int cuEventQuery(Event* event) {
  std::lock_guard lock(gpu().mutex);
  return gpu().queues[event->queue].finished >= event->task ? 0 : NOT_READY;
}

int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  if (!start->time || !end->time) return INVALID_VALUE;
  if (cuEventQuery(start) || cuEventQuery(end)) return NOT_READY;
  return *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count(), 0;
}

int cuStreamBatchMemOp_v2(Stream* stream, u32 count, const WordOp* first, u32) {
  if (count == 0 || count > 255) return INVALID_VALUE;
  return enqueue(stream, [ops = std::vector(first, first + count)] {
    for (const WordOp& op : ops) {
      auto& word = *(std::atomic<u64>*)op.address;
      if (op.operation == 5) word = op.value;
      auto holds = [&] { return (long long)(word - op.value) >= 0; };
      for (int tries = 0; op.operation == 4 && !holds(); tries++) {
        tries < 50 ? sched_yield() : usleep(100);
      }
    }
  });
}

int cuPointerGetAttributes(u32 count, const int* attributes, void** answers, u64 address) {
  std::lock_guard lock(gpu().mutex);
  auto found = gpu().memory.upper_bound(address);
  if (found == gpu().memory.begin()) return 0;
  auto [start, range] = *--found;
  for (u32 i = 0; i < count && address - start < range.bytes; i++) {
    const int attribute = attributes[i];
    if (attribute == 2) *(int*)answers[i] = range.device < 0 ? 1 : 2;
    else if (attribute == 9) *(int*)answers[i] = std::max(range.device, 0);
    else *(u64*)answers[i] = attribute == 7 ? range.id : attribute == 11 ? start : range.bytes;
  }
  return 0;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  std::lock_guard lock(gpu().mutex);
  *free = *total = 1ull << 36;
  for (auto [handle, bytes] : gpu().created) *free -= bytes;
  return 0;
}

int cuMemAllocAsync(u64* address, size_t bytes, Stream*) {
  if (!depth) return INVALID_CONTEXT;
  if (bytes > 1ull << 36 || posix_memalign((void**)address, 256, bytes)) return OUT_OF_MEMORY;
  return remember(*address, bytes), 0;
}

int cuMemFreeAsync(u64 address, Stream* stream) { return enqueue(stream, [=] { forget(address), free((void*)address); }); }
int cuMemsetD8Async(u64 into, u8 value, size_t bytes, Stream* stream) { return enqueue(stream, [=] { memset((void*)into, value, bytes); }); }
int cuMemcpyAsync(void* into, void* from, size_t bytes, Stream* stream) { return enqueue(stream, [=] { memcpy(into, from, bytes); }); }

int cuMemcpy2DAsync_v2(const RowCopy* rows, Stream* stream) {
  return enqueue(stream, [copy = *rows] {
    for (size_t row = 0; row < copy.height; row++) {
      memcpy(copy.into.address + row * copy.into.pitch, copy.from.address + row * copy.from.pitch, copy.width);
    }
  });
}

int cuMemHostRegister_v2(u64 host, size_t bytes, unsigned) { return depth ? remember(host, bytes, true), 0 : INVALID_CONTEXT; }
int cuMemHostUnregister(u64 host) { return wait_for_all(), forget(host), 0; }
int cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned) { return *address = host, 0; }
int cuMemGetAllocationGranularity(size_t* granule, const void*, int) { return *granule = 2 << 20, 0; }

// The handle of shareable memory is a descriptor.
int cuMemCreate(u64* handle, size_t bytes, const void*, u64) {
  int file = *handle = memfd_create("emulated GPU", MFD_CLOEXEC);
  std::lock_guard lock(gpu().mutex);
  gpu().created[file] = bytes;
  return file < 0 || ftruncate(file, bytes) ? OUT_OF_MEMORY : 0;
}

int cuMemRelease(u64 handle) {
  std::lock_guard lock(gpu().mutex);
  return gpu().created.erase(handle), close(handle), 0;
}

int cuMemExportToShareableHandle(int* file, u64 handle, int, u64) { return (*file = dup(handle)) < 0; }
// Nothing can be read through this DMA-BUF.
int cuMemGetHandleForAddressRange(int* file, u64 address, size_t bytes, int, u64) {
  return (address | bytes) % 4096 ? INVALID_VALUE : (*file = memfd_create("emulated DMA-BUF", MFD_CLOEXEC)) < 0;
}

int cuMemImportFromShareableHandle(u64* handle, long file, int) { return int(*handle = dup(file)) < 0; }
int cuMemAddressFree(void* address, size_t bytes) { return munmap(address, bytes) != 0; }
int cuMemUnmap(u64 address, size_t) { return wait_for_all(), forget(address), 0; }
int cuMemSetAccess(void* address, size_t bytes, const void*, size_t) { return mprotect(address, bytes, PROT_READ | PROT_WRITE) != 0; }

int cuMemAddressReserve(void** address, size_t bytes, size_t, u64, u64) {
  return (*address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) == MAP_FAILED;
}

int cuMemMap(void* address, size_t bytes, size_t, u64 handle, u64) {
  remember(u64(address), bytes);
  return mmap(address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) == MAP_FAILED;
}

}  // extern "C"
