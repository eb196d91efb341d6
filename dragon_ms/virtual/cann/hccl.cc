// HCCL's communicators and collectives.
#include <unistd.h>

#include <cstring>
#include <random>

#include "link.h"

using namespace dragon::npu;

namespace {

constexpr size_t kRootInfoBytes = 4108;  // HCCL_ROOT_INFO_BYTES
constexpr int kInternalError = 4;        // HCCL_E_INTERNAL

struct Communicator {
  std::string name;
  uint32_t rank, size;
};

// `peer` is the other end of a Send or a Recv, or the root of a Broadcast.
int Collective(const char* kind, const Communicator* group, const void* stream, const void* from, const void* to,
               uint64_t count, int type, const Json& reduction, const Json& peer) {
  return Post(List("collective", stream, group->name, kind, from, to, count, type, reduction, peer)) ? kInternalError
                                                                                                     : kSuccess;
}

}  // namespace

extern "C" {

// One rank draws a name, and MindSpore hands it to the others.
int HcclGetRootInfo(char* root) {
  std::random_device random;
  const uint32_t name[] = {random(), random()};
  strncpy(root, Hex(name, sizeof name).c_str(), kRootInfoBytes);
  return kSuccess;
}

int HcclCommInitRootInfo(uint32_t size, const char* root, uint32_t rank, Communicator** group) {
  *group = new Communicator{root, rank, size};
  return Ask(List("join", root, rank, size)).status ? kInternalError : kSuccess;
}

int HcclCommInitRootInfoConfig(uint32_t size, const char* root, uint32_t rank, const void*, Communicator** group) {
  return HcclCommInitRootInfo(size, root, rank, group);
}

int HcclGetRankId(const Communicator* group, uint32_t* rank) {
  *rank = group->rank;
  return kSuccess;
}

int HcclGetRankSize(const Communicator* group, uint32_t* size) {
  *size = group->size;
  return kSuccess;
}

int HcclGetCommName(const Communicator* group, char* name) {
  strcpy(name, group->name.c_str());
  return kSuccess;
}

// A failed collective shows in the next wait for its stream.
int HcclGetCommAsyncError(const Communicator*, int* error) { return *error = kSuccess; }
const char* HcclGetErrorString(int) { return "the virtual NPU's message above has the cause"; }

int HcclAllGather(const void* from, void* to, uint64_t count, int type, const Communicator* group, void* stream) {
  return Collective("AllGather", group, stream, from, to, count, type, {}, {});
}

int HcclAllReduce(const void* from, void* to, uint64_t count, int type, int reduction, const Communicator* group,
                  void* stream) {
  return Collective("AllReduce", group, stream, from, to, count, type, reduction, {});
}

int HcclReduceScatter(const void* from, void* to, uint64_t count, int type, int reduction, const Communicator* group,
                      void* stream) {
  return Collective("ReduceScatter", group, stream, from, to, count, type, reduction, {});
}

int HcclBroadcast(void* data, uint64_t count, int type, uint32_t root, const Communicator* group, void* stream) {
  return Collective("Broadcast", group, stream, data, data, count, type, {}, root);
}

int HcclSend(const void* from, uint64_t count, int type, uint32_t to, const Communicator* group, void* stream) {
  return Collective("Send", group, stream, from, nullptr, count, type, {}, to);
}

int HcclRecv(void* to, uint64_t count, int type, uint32_t from, const Communicator* group, void* stream) {
  return Collective("Recv", group, stream, nullptr, to, count, type, {}, from);
}

}  // extern "C"
