// Four of MindSpore's own functions, overridden by loading this library first. The names are those of one release.
#include <dlfcn.h>

#include <string>

#define EMIT_TASKS "_ZN9mindspore8pipeline14TaskEmitActionERKSt10shared_ptrINS0_8ResourceEE"
#define NODE_TARGET "_ZN9mindspore14GetCNodeTargetERKSt10shared_ptrINS_7AnfNodeEE"
#define BUILD_GRAPH \
  "_ZN9mindspore7backend14BackendManager5BuildERKSt10shared_ptrINS_9FuncGraphEERKNS0_16BackendJitConfigERKSs"
#define LOAD_PLUGIN                                                                                                   \
  "_ZN9mindspore13plugin_loader12PluginLoader14LoadDynamicLibERKSsPSt3mapISsPvSt4lessISsESaISt4pairIS2_S5_EEEPSt18bas" \
  "ic_stringstreamIcSt11char_traitsIcESaIcEEb"

namespace {

void (*after_front_end)() = nullptr;
void (*rewrite_graph)(void *graph) = nullptr;

template <class Function>
Function *Original(const char *library, const char *symbol) {
  return reinterpret_cast<Function *>(dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol));
}

}  // namespace

extern "C" void cluster_set_hooks(void (*after)(), void (*rewrite)(void *)) {
  after_front_end = after;
  rewrite_graph = rewrite;
}

// The partitioner runs under the label Ascend. With the real plugin loaded, it would make its groups on an NPU.
bool LoadPlugin(const std::string &file, void *handles, void *errors, bool gpu) __asm__(LOAD_PLUGIN);
bool LoadPlugin(const std::string &file, void *handles, void *errors, bool gpu) {
  if (file.find("ascend", file.rfind('/')) != std::string::npos) return false;
  return Original<decltype(LoadPlugin)>("libmindspore_hardware_abstract.so", LOAD_PLUGIN)(file, handles, errors, gpu);
}

// Runs between the front end, which holds the partitioner, and the choice of kernels.
bool EmitTasks(void *resource) __asm__(EMIT_TASKS);
bool EmitTasks(void *resource) {
  if (after_front_end != nullptr) after_front_end();
  return Original<decltype(EmitTasks)>("libmindspore_frontend.so", EMIT_TASKS)(resource);
}

// With nodes on two devices the graph is cut into pieces, loses ordering edges and gives wrong pipeline gradients.
std::string NodeTarget(void *node) __asm__(NODE_TARGET);
std::string NodeTarget(void *) { return "CPU"; }

unsigned long BuildGraph(void *manager, void *graph, void *config, void *backend) __asm__(BUILD_GRAPH);
unsigned long BuildGraph(void *manager, void *graph, void *config, void *backend) {
  if (rewrite_graph != nullptr) rewrite_graph(graph);
  return Original<decltype(BuildGraph)>("libmindspore_backend_manager.so", BUILD_GRAPH)(manager, graph, config, backend);
}
