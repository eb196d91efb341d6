// aclrt and acltdt: devices, memory, streams, events and the queue that feeds a sunk graph.
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "link.h"

using namespace dragon::npu;

namespace {

constexpr int kNoContext = 107002;      // ACL_ERROR_RT_CONTEXT_NULL
constexpr int kReportTimeout = 107012;  // ACL_ERROR_RT_REPORT_TIMEOUT
constexpr int kNoMemory = 207001;       // ACL_ERROR_RT_MEMORY_ALLOCATION
constexpr int kQueueEmpty = 207013;     // ACL_ERROR_RT_QUEUE_EMPTY

std::atomic<int> own_device{-1};

// Streams, events and the like are only names to the host.
int NewHandle(void** handle) {
  static std::atomic<uintptr_t> count{0};
  *handle = reinterpret_cast<void*>(++count << 4);
  return kSuccess;
}

// The addresses of device memory. The host cannot read them: it would crash, as on a real machine.
class Addresses {
 public:
  int Reserve(void** address, size_t bytes) {
    *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return Refuse(kNoMemory, "the host has no addresses left; see ulimit -v");
    std::lock_guard guard(lock_);
    sizes_[static_cast<char*>(*address)] = bytes;
    return Ask(List("reserve", *address, bytes)).status;
  }

  int Release(void* address) {
    std::lock_guard guard(lock_);
    const auto range = sizes_.extract(static_cast<char*>(address));
    if (!range) return Refuse(kInvalidParameter, "what is freed is no device memory");
    const int status = Ask(List("release", address)).status;
    munmap(address, range.mapped());
    return status;
  }

  bool Holds(const void* address) {
    std::lock_guard guard(lock_);
    auto after = sizes_.upper_bound(static_cast<const char*>(address));
    return after != sizes_.begin() && (--after, address < after->first + after->second);
  }

 private:
  std::mutex lock_;
  std::map<const char*, size_t> sizes_;
};

Addresses& addresses = *new Addresses;

// As the manual has it, a copy's direction follows from its addresses. Without a stream it takes place at once.
int Copy(void* to, size_t room, const void* from, size_t bytes, const Json& stream) {
  if (bytes > room) return Refuse(kInvalidParameter, "a copy is larger than its destination");
  const bool to_device = addresses.Holds(to), from_device = addresses.Holds(from);
  if (to_device && from_device) return Post(List("copy", stream, to, from, bytes));
  if (to_device) return Post(List("write", stream, to), from, bytes);
  if (from_device) return Ask(List("read", stream, from, bytes), nullptr, 0, to).status;
  memmove(to, from, bytes);
  return kSuccess;
}

int Fill(void* to, size_t room, int byte, size_t bytes, const Json& stream) {
  if (bytes > room) return Refuse(kInvalidParameter, "a fill is larger than its destination");
  if (addresses.Holds(to)) return Post(List("fill", stream, to, byte & 0xFF, bytes));
  memset(to, byte, bytes);
  return kSuccess;
}

struct Callback {
  void* event;
  void (*function)(void*);
  void* argument;
};

struct Callbacks {
  std::mutex lock;
  std::condition_variable added;
  std::deque<Callback> waiting;
}& callbacks = *new Callbacks;

struct Item {
  int kind, type;  // acltdtTensorType and aclDataType
  std::vector<int64_t> shape;
  std::string data;
};
using Dataset = std::vector<const Item*>;

}  // namespace

extern "C" {

const char* aclGetRecentErrMsg() { return TakeLastError(); }
const char* aclrtGetSocName() { return getenv("DRAGON_VIRTUAL_CHIP"); }

// The version begins the structure, as text. Logs and manifests repeat it, and so name the device as virtual.
int aclsysGetCANNVersion(int, char* version) {
  strcpy(version, CANN_VERSION " (virtual NPU)");
  return kSuccess;
}

int aclrtGetDeviceCount(uint32_t* count) {
  const char* devices = getenv("DRAGON_VIRTUAL_DEVICES");
  *count = devices ? atoi(devices) : 0;
  return kSuccess;
}

int aclrtSetDevice(int device) {
  if (device == own_device) return kSuccess;
  const int status = Ask(List("open", device)).status;
  if (status == kSuccess) own_device = device;
  return status;
}

int aclrtGetDevice(int* device) { return (*device = own_device) < 0 ? kNoContext : kSuccess; }

int aclrtCreateContext(void** context, int device) {
  NewHandle(context);
  return aclrtSetDevice(device);
}

int aclrtGetCurrentContext(void** context) {
  *context = &own_device;
  return own_device < 0 ? kNoContext : kSuccess;
}

int aclrtGetRunMode(int* mode) {
  *mode = 1;  // ACL_HOST
  return kSuccess;
}

int aclrtSetDeviceSatMode(int mode) {
  return mode == 1 ? kSuccess : Refuse(kNotSupported, "only the INF_NAN mode of overflow is written");
}

// Memory

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  const Reply reply = Ask(List("memory_info"));
  *free = reply.values[0];
  *total = reply.values[1];
  return reply.status;
}

int aclrtReserveMemAddress(void** address, size_t bytes) { return addresses.Reserve(address, bytes); }
int aclrtReleaseMemAddress(void* address) { return addresses.Release(address); }
int aclrtFreePhysical(void* handle) { return Post(List("give_back", handle)); }
int aclrtMapMem(void* address, size_t bytes) { return Post(List("map", address, bytes)); }
int aclrtUnmapMem(void* address) { return Post(List("unmap", address)); }

int aclrtMallocPhysical(void** handle, size_t bytes) {
  NewHandle(handle);
  return Ask(List("take", *handle, bytes)).status;
}

int aclrtMalloc(void** address, size_t bytes) {
  if (const int status = addresses.Reserve(address, bytes)) return status;
  if (const int status = Ask(List("take", *address, bytes)).status) {
    addresses.Release(*address);
    return status;
  }
  return aclrtMapMem(*address, bytes);
}

int aclrtMallocAlign32(void** address, size_t bytes) { return aclrtMalloc(address, bytes); }

int aclrtFree(void* address) {
  aclrtFreePhysical(address);
  return addresses.Release(address);
}

// Operators here need no workspace, so they never call the allocator that this describes.
void* aclrtAllocatorCreateDesc() { return &addresses; }

int aclrtMallocHost(void** address, size_t bytes) { return posix_memalign(address, 64, bytes) ? kNoMemory : kSuccess; }

int aclrtFreeHost(void* address) {
  free(address);
  return kSuccess;
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes) { return Copy(to, room, from, bytes, {}); }
int aclrtMemset(void* to, size_t room, int byte, size_t bytes) { return Fill(to, room, byte, bytes, {}); }

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, int, const void* stream) {
  return Copy(to, room, from, bytes, stream);
}

int aclrtMemsetAsync(void* to, size_t room, int byte, size_t bytes, const void* stream) {
  return Fill(to, room, byte, bytes, stream);
}

// Streams and events

int aclrtCreateStream(void** stream) { return NewHandle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return NewHandle(stream); }
int aclrtSynchronizeStream(void* stream) { return Ask(List("wait_for_stream", stream)).status; }
int aclrtSynchronizeStreamWithTimeout(void* stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDevice() { return Ask(List("wait_for_device")).status; }
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }

int aclrtStreamQuery(void* stream, int* status) {
  const Reply reply = Ask(List("stream_is_idle", stream));
  *status = reply.values[0] ? 0 : 1;  // ACL_STREAM_STATUS_COMPLETE, NOT_READY
  return reply.status;
}

int aclrtCreateEvent(void** event) { return NewHandle(event); }
int aclrtCreateEventWithFlag(void** event) { return NewHandle(event); }
int aclrtCreateEventExWithFlag(void** event) { return NewHandle(event); }
int aclrtDestroyEvent(void* event) { return Post(List("destroy_event", event)); }
int aclrtRecordEvent(void* event, void* stream) { return Post(List("record", stream, event)); }
int aclrtStreamWaitEvent(void* stream, void* event) { return Post(List("stream_waits", stream, event)); }
int aclrtSynchronizeEvent(void* event) { return Ask(List("wait_for_event", event)).status; }

int aclrtQueryEventStatus(void* event, int* status) {
  const Reply reply = Ask(List("event_has_passed", event));
  *status = reply.values[0];  // ACL_EVENT_RECORDED_STATUS_NOT_READY, COMPLETE
  return reply.status;
}

int aclrtLaunchCallback(void (*function)(void*), void* argument, int, void* stream) {
  Callback callback{nullptr, function, argument};
  NewHandle(&callback.event);
  const int status = aclrtRecordEvent(callback.event, stream);
  std::lock_guard guard(callbacks.lock);
  callbacks.waiting.push_back(callback);
  callbacks.added.notify_one();
  return status;
}

int aclrtProcessReport(int milliseconds) {
  std::unique_lock guard(callbacks.lock);
  const auto patience = milliseconds < 0 ? std::chrono::hours(1) : std::chrono::milliseconds(milliseconds);
  if (!callbacks.added.wait_for(guard, patience, [] { return !callbacks.waiting.empty(); })) return kReportTimeout;
  const Callback callback = callbacks.waiting.front();
  callbacks.waiting.pop_front();
  guard.unlock();
  Ask(List("reach_event", callback.event));
  aclrtDestroyEvent(callback.event);
  callback.function(callback.argument);
  return kSuccess;
}

// Queues

std::string* acltdtCreateChannelWithCapacity(uint32_t, const char* name, size_t capacity) {
  Post(List("create_queue", name, capacity));
  return new std::string(name);
}

int acltdtStopChannel(std::string* channel) { return Post(List("stop_queue", *channel)); }
// The name is kept, since MindSpore's sender may still be using it.
int acltdtDestroyChannel(std::string* channel) { return acltdtStopChannel(channel); }

int acltdtQueryChannelSize(const std::string* channel, size_t* size) {
  const Reply reply = Ask(List("queue_length", *channel));
  *size = reply.values[0];
  return reply.status;
}

Item* acltdtCreateDataItem(int kind, const int64_t* shape, size_t rank, int type, const char* data, size_t bytes) {
  return new Item{kind, type, {shape, shape + rank}, {data, data + bytes}};
}

int acltdtGetTensorTypeFromItem(const Item* item) { return item->kind; }
int acltdtGetDataTypeFromItem(const Item* item) { return item->type; }

int acltdtDestroyDataItem(Item* item) {
  delete item;
  return kSuccess;
}

Dataset* acltdtCreateDataset() { return new Dataset; }
size_t acltdtGetDatasetSize(const Dataset* dataset) { return dataset->size(); }
const Item* acltdtGetDataItem(const Dataset* dataset, size_t index) { return dataset->at(index); }

int acltdtAddDataItem(Dataset* dataset, const Item* item) {
  dataset->push_back(item);
  return kSuccess;
}

int acltdtDestroyDataset(Dataset* dataset) {
  delete dataset;
  return kSuccess;
}

int acltdtSendTensor(const std::string* channel, const Dataset* dataset) {
  std::vector<Json> items;
  std::string data;
  for (const Item* item : *dataset) {
    items.push_back(List(item->type, item->shape, item->data.size()));
    data += item->data;
  }
  return Ask(List("enqueue", *channel, items), data.data(), data.size()).status;
}

// Only Print and its kin send to the host, and they are not written.
int acltdtReceiveTensor() {
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  return kQueueEmpty;
}

}  // extern "C"
