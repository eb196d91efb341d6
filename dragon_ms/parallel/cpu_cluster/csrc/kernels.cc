// CPU kernels for the collectives that MindSpore's partitioner inserts, and its view of ranks and groups.
#include <algorithm>

#include "include/utils/comm_manager.h"
#include "kernel/cpu/cpu_kernel.h"
#include "transport.h"

namespace mindspore::kernel {
namespace {

namespace cluster = dragon::cluster;
using Tensors = std::vector<KernelTensor*>;

class Groups : public CommManager {
 public:
  Groups() : CommManager("hccl") {}
  uint32_t GetRank() override { return cluster::Latest().rank(); }
  bool DestroyGroup(const std::string&) const override { return true; }
  bool CreateGroupSync(const std::string& group, const std::vector<unsigned>& ranks) const override {
    cluster::Latest().CreateGroup(group, ranks);
    return true;
  }
  bool GetRankID(const std::string& group, unsigned* index) const override {
    *index = cluster::Latest().IndexIn(group);
    return true;
  }
  bool GetRankSize(const std::string& group, unsigned* size) const override {
    *size = cluster::Latest().RanksOf(group).size();
    return true;
  }
};

template <class T, class Operation>
cluster::Combine ElementWise(Operation operation) {
  return [operation](void* total, const void* part, size_t bytes) {
    auto* into = static_cast<T*>(total);
    std::transform(into, into + bytes / sizeof(T), static_cast<const T*>(part), into, operation);
  };
}

template <class T>
cluster::Combine Reduction(const std::string& name) {
  if (name == "sum") return ElementWise<T>([](T a, T b) { return a + b; });
  if (name == "max") return ElementWise<T>([](T a, T b) { return a < b ? b : a; });
  if (name == "min") return ElementWise<T>([](T a, T b) { return b < a ? b : a; });
  MS_LOG(EXCEPTION) << "The CPU cluster has no reduction named " << name;
}

cluster::Combine Reduction(const std::string& name, TypeId dtype) {
  switch (dtype) {
    case kNumberTypeFloat32:
      return Reduction<float>(name);
    case kNumberTypeFloat16:
      return Reduction<float16>(name);
    case kNumberTypeBFloat16:
      return Reduction<bfloat16>(name);
    case kNumberTypeInt32:
      return Reduction<int32_t>(name);
    default:
      MS_LOG(EXCEPTION) << "The CPU cluster cannot reduce " << TypeIdToString(dtype);
  }
}

class Collective : public NativeCpuKernelMod {
 public:
  std::vector<KernelAttr> GetOpSupport() override { return {KernelAttr().AddSkipCheckAttr(true)}; }
  bool Init(const Tensors&, const Tensors&) override { return true; }
  bool Launch(const Tensors& inputs, const Tensors&, const Tensors& outputs) override {
    // A fused collective carries several tensors.
    for (size_t i = 0; i < outputs.size(); ++i) Run(Attribute<std::string>("group"), inputs, outputs, i);
    return true;
  }

 protected:
  virtual void Run(const std::string& group, const Tensors& inputs, const Tensors& outputs, size_t i) = 0;

  template <class T>
  T Attribute(const char* name) const {
    return GetValue<T>(primitive_->GetAttr(name));
  }
  cluster::Combine ReductionOf(const KernelTensor* tensor) const {
    return Reduction(Attribute<std::string>("op"), tensor->dtype_id());
  }
};

class AllReduce : public Collective {
  void Run(const std::string& group, const Tensors& in, const Tensors& out, size_t i) override {
    cluster::Latest().AllReduce(group, in[i]->device_ptr(), out[i]->device_ptr(), out[i]->size(), ReductionOf(out[i]));
  }
};

class ReduceScatter : public Collective {
  void Run(const std::string& group, const Tensors& in, const Tensors& out, size_t i) override {
    cluster::Latest().ReduceScatter(group, in[i]->device_ptr(), out[i]->device_ptr(), out[i]->size(),
                                    ReductionOf(out[i]));
  }
};

class AllGather : public Collective {
  void Run(const std::string& group, const Tensors& in, const Tensors& out, size_t i) override {
    cluster::Latest().AllGather(group, in[i]->device_ptr(), out[i]->device_ptr(), in[i]->size());
  }
};

class Send : public Collective {
  void Run(const std::string& group, const Tensors& in, const Tensors&, size_t i) override {
    cluster::Latest().Send(group, Attribute<int64_t>("dest_rank"), in[i]->device_ptr(), in[i]->size());
  }
};

class Receive : public Collective {
  void Run(const std::string& group, const Tensors&, const Tensors& out, size_t i) override {
    cluster::Latest().Receive(group, Attribute<int64_t>("src_rank"), out[i]->device_ptr(), out[i]->size());
  }
};

template <class Kernel>
void Replace(const char* name) {
  auto& factory = Factory<NativeCpuKernelMod>::Instance();
  factory.UnRegister(name);
  factory.Register(name, [] { return std::make_shared<Kernel>(); });
}

}  // namespace

// Call it once the stock CPU kernels are loaded, so that these take their place.
extern "C" void cluster_install_kernels() {
  CommManager::Register("Ascend", std::make_shared<Groups>());
  Replace<AllReduce>("AllReduce");
  Replace<ReduceScatter>("ReduceScatter");
  Replace<AllGather>("AllGather");
  Replace<Send>("Send");
  Replace<Receive>("Receive");
}

}  // namespace mindspore::kernel
