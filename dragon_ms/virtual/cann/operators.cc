// Launches: aclnn's executors, the older aclop calls, and Triton kernels.
#include "operators.h"

#include <algorithm>
#include <cstdlib>

namespace dragon::npu {
namespace {

constexpr int kHostMemory = 1, kHostMemoryUnseenByCompiler = 2;  // aclMemType

Json Describe(const View& view) {
  return List(view.type, view.format, view.shape, view.strides, view.offset, view.address);
}

struct Description {
  int type, format;
  std::vector<int64_t> shape;
  bool is_on_host = false;
  std::string constant;
};

struct Buffer {
  void* address;
  size_t bytes;
};

using Attributes = std::vector<Json>;

template <class Value>
int Set(Attributes* attributes, const char* name, const Value& value) {
  attributes->push_back(List(name, value));
  return kSuccess;
}

std::vector<Json> Operands(int count, const Description* const* descriptions, const Buffer* const* buffers) {
  std::vector<Json> operands;
  for (int i = 0; i < count; ++i) {
    const Description& tensor = *descriptions[i];
    const Buffer buffer = buffers[i] ? *buffers[i] : Buffer{};
    const Json data = !tensor.constant.empty() ? Json(tensor.constant)
                      : tensor.is_on_host      ? Json(Hex(buffer.address, buffer.bytes))
                                               : Json(buffer.address);
    operands.push_back(List(tensor.type, tensor.format, tensor.shape, Json(), 0, data));
  }
  return operands;
}

template <class Owned>
int Destroy(const Owned* owned) {
  delete owned;
  return kSuccess;
}

}  // namespace

Argument Keep(const Tensor* tensor) {
  return tensor ? [view = *tensor] { return Describe(*view); } : Keep(Json());
}

Argument Keep(const TensorList* tensors) {
  std::vector<Argument> each;
  for (const Tensor* tensor : *tensors) each.push_back(Keep(tensor));
  return [each] {
    std::vector<Json> views;
    for (const Argument& view : each) views.push_back(view());
    return Json(views);
  };
}

Argument Keep(const Json* value) { return Keep(value ? *value : Json()); }

int Launch(Executor* executor, const void* stream) {
  std::vector<Json> arguments;
  for (const Argument& argument : executor->arguments) arguments.push_back(argument());
  const int status = Post(List("aclnn", stream, executor->name, arguments));
  if (!executor->is_repeatable) delete executor;
  return status;
}

extern "C" {

size_t aclDataTypeSize(int type) {
  constexpr int kBFloat16 = 27;
  constexpr size_t kSizes[] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1};
  return type == kBFloat16 ? 2 : type >= 0 && type < static_cast<int>(std::size(kSizes)) ? kSizes[type] : 0;
}

// aclnn

Tensor* aclCreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t* strides, int64_t offset,
                        int format, const int64_t*, uint64_t, void* address) {
  return new Tensor(new View{type, format, {shape, shape + rank}, {strides, strides + rank}, offset, address});
}

TensorList* aclCreateTensorList(const Tensor* const* tensors, uint64_t count) {
  return new TensorList(tensors, tensors + count);
}

Json* aclCreateScalar(const void* value, int type) { return new Json(List(type, Hex(value, aclDataTypeSize(type)))); }
Json* aclCreateIntArray(const int64_t* values, uint64_t count) { return new Json(std::vector(values, values + count)); }
Json* aclCreateBoolArray(const uint8_t* values, uint64_t count) {
  return new Json(std::vector(values, values + count));
}

int aclDestroyTensor(const Tensor* tensor) { return Destroy(tensor); }
int aclDestroyScalar(const Json* value) { return Destroy(value); }
int aclDestroyIntArray(const Json* values) { return Destroy(values); }
int aclDestroyBoolArray(const Json* values) { return Destroy(values); }
int aclDestroyAclOpExecutor(const Executor* executor) { return Destroy(executor); }

int aclDestroyTensorList(const TensorList* tensors) {
  if (tensors) std::for_each(tensors->begin(), tensors->end(), aclDestroyTensor);
  return Destroy(tensors);
}

int aclSetAclOpExecutorRepeatable(Executor* executor) {
  executor->is_repeatable = true;
  return kSuccess;
}

int aclSetTensorAddr(Executor*, size_t, const Tensor* tensor, void* address) {
  if (tensor) (*tensor)->address = address;
  return kSuccess;
}

int aclSetDynamicTensorAddr(Executor* executor, size_t index, size_t member, const TensorList* tensors, void* address) {
  return aclSetTensorAddr(executor, index, tensors->at(member), address);
}

// aclop

Description* aclCreateTensorDesc(int type, int rank, const int64_t* shape, int format) {
  return new Description{type, format, {shape, shape + rank}, false, {}};
}

void aclDestroyTensorDesc(const Description* description) { delete description; }
size_t aclGetTensorDescNumDims(const Description* description) { return description->shape.size(); }

size_t aclGetTensorDescSize(const Description* description) {
  size_t bytes = aclDataTypeSize(description->type);
  for (const int64_t size : description->shape) bytes *= size;
  return bytes;
}

int aclGetTensorDescDimV2(const Description* description, size_t axis, int64_t* size) {
  *size = description->shape.at(axis);
  return kSuccess;
}

int aclSetTensorFormat(Description* description, int format) {
  description->format = format;
  return kSuccess;
}

int aclSetTensorShape(Description* description, int rank, const int64_t* shape) {
  description->shape.assign(shape, shape + rank);
  return kSuccess;
}

int aclSetTensorPlaceMent(Description* description, int place) {
  description->is_on_host = place == kHostMemory || place == kHostMemoryUnseenByCompiler;
  return kSuccess;
}

int aclSetTensorConst(Description* description, const void* data, size_t bytes) {
  description->constant = Hex(data, bytes);
  return kSuccess;
}

Buffer* aclCreateDataBuffer(void* address, size_t bytes) { return new Buffer{address, bytes}; }
void* aclGetDataBufferAddr(const Buffer* buffer) { return buffer->address; }
int aclDestroyDataBuffer(const Buffer* buffer) { return Destroy(buffer); }

int aclUpdateDataBuffer(Buffer* buffer, void* address, size_t bytes) {
  *buffer = {address, bytes};
  return kSuccess;
}

Attributes* aclopCreateAttr() { return new Attributes; }
void aclopDestroyAttr(const Attributes* attributes) { delete attributes; }
int aclopSetAttrBool(Attributes* to, const char* name, uint8_t value) { return Set(to, name, value != 0); }
int aclopSetAttrInt(Attributes* to, const char* name, int64_t value) { return Set(to, name, value); }
int aclopSetAttrFloat(Attributes* to, const char* name, float value) { return Set(to, name, double{value}); }
int aclopSetAttrString(Attributes* to, const char* name, const char* value) { return Set(to, name, value); }
int aclopSetAttrDataType(Attributes* to, const char* name, int type) { return Set(to, name, type); }

int aclopSetAttrListInt(Attributes* to, const char* name, int count, const int64_t* values) {
  return Set(to, name, std::vector(values, values + count));
}

int aclopSetAttrListDataType(Attributes* to, const char* name, int count, const int* types) {
  return Set(to, name, std::vector(types, types + count));
}

int aclopSetAttrListListInt(Attributes* to, const char* name, int count, const int* lengths,
                            const int64_t* const* rows) {
  std::vector<std::vector<int64_t>> lists;
  for (int i = 0; i < count; ++i) lists.emplace_back(rows[i], rows[i] + lengths[i]);
  return Set(to, name, lists);
}

int aclopCompileAndExecute(const char* name, int input_count, const Description* const* inputs,
                           const Buffer* const* input_buffers, int output_count, const Description* const* outputs,
                           const Buffer* const* output_buffers, const Attributes* attributes, int, int, const char*,
                           const void* stream) {
  return Post(List("aclop", stream, name, Operands(input_count, inputs, input_buffers),
                   Operands(output_count, outputs, output_buffers), attributes ? *attributes : Attributes()));
}

// Triton: `launcher.py` makes the request.

int dragon_launch_kernel(const char* request) {
  Json json;
  json.text = request;
  return Post(json);
}

}  // extern "C"
}  // namespace dragon::npu
