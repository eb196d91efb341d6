// aclnn's arguments. `build.py` writes each operator's two entry points in terms of Prepare and Launch.
#pragma once

#include <functional>
#include <memory>

#include "link.h"

namespace dragon::npu {

struct View {
  int type, format;
  std::vector<int64_t> shape, strides;
  int64_t offset;
  void* address;
};

// An executor outlives the tensors that it was made from, and sees them move until then.
using Tensor = std::shared_ptr<View>;
using TensorList = std::vector<const Tensor*>;
using Argument = std::function<Json()>;

Argument Keep(const Tensor* tensor);
Argument Keep(const TensorList* tensors);
Argument Keep(const Json* value);  // a scalar or an array
inline Argument Keep(Json value) {
  return [value] { return value; };
}

struct Executor {
  const char* name;
  std::vector<Argument> arguments;
  bool is_repeatable = false;
};

template <class... Arguments>
int Prepare(const char* name, uint64_t* workspace_bytes, Executor** executor, Arguments... arguments) {
  *workspace_bytes = 0;
  *executor = new Executor{name, {Keep(arguments)...}};
  return kSuccess;
}

int Launch(Executor* executor, const void* stream);

}  // namespace dragon::npu
