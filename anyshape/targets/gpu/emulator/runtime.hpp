// The part of HIP's C interface that anyshape uses, on the host.
//
// Work is done as it is enqueued, unless its stream is being captured. Calls are checked as HIP checks them.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <set>
#include <string>

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONFIGURATION = 9,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  LAUNCH_FAILURE = 719,
  CAPTURE_UNSUPPORTED = 900,
};

struct Dim3 {
  unsigned x, y, z;
};

struct KernelNodeParams {
  Dim3 block;
  void** extra;
  struct Function* function;
  Dim3 grid;
  void** arguments;
  unsigned shared;
};

struct Function {
  const ModuleEntry* module;
  const KernelEntry* kernel;
};

struct Module {
  void* library;
  const ModuleEntry* entry;
  std::list<Function> functions;
};

struct Node {
  Function function;
  Dim3 grid;
  std::vector<unsigned long long> words;
  const Node* origin;  // of a node in an executable graph: the node that it was made from
};

struct Graph {
  std::list<Node> nodes;
};

// A stream is any word that the caller likes, since all work is in order anyway.
typedef void* Stream;

struct Capture {
  Stream stream;
  Graph* graph;
  Node* last;
};

static std::mutex lock;
static Scheduler& scheduler = *new Scheduler;  // never destroyed: a thread may be in it when the process ends
static std::set<void*>& device_memory = *new std::set<void*>;
static std::set<void*>& pinned_memory = *new std::set<void*>;
static thread_local Capture capture;
static thread_local char reason[512];  // more about the last failure of a module or a launch
static const int fork_handlers = pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });

static bool capturing(Stream stream) { return capture.graph && capture.stream == stream; }

static Status allocate(std::set<void*>& pool, void** address, size_t size) {
  // Poisoning touches every page, so a size that the system would grant but cannot back must fail here.
  const size_t most = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 2;
  *address = nullptr;
  if (!size) return SUCCESS;
  if (size > most || posix_memalign(address, 256, size)) return OUT_OF_MEMORY;
  memset(*address, -1, size);
  const std::lock_guard guard(lock);
  pool.insert(*address);
  return SUCCESS;
}

static Status release(std::set<void*>& pool, void* address) {
  const std::lock_guard guard(lock);
  if (address && !pool.erase(address)) return INVALID_VALUE;
  free(address);
  return SUCCESS;
}

static Status describe(Node& node, const KernelNodeParams& p) {
  if (!p.function || !p.arguments || p.extra || p.shared) return INVALID_VALUE;
  const KernelEntry& kernel = *p.function->kernel;
  if (p.block.x != unsigned(kernel.threads) || p.block.x > Scheduler::MOST_THREADS || p.block.y != 1 || p.block.z != 1)
    return INVALID_CONFIGURATION;
  if (!p.grid.x || !p.grid.y || p.grid.z != 1 || 1ull * p.grid.x * p.block.x >> 32) return INVALID_CONFIGURATION;
  node.function = *p.function, node.grid = p.grid;
  node.words.resize(kernel.arguments);
  for (int i = 0; i < kernel.arguments; ++i) memcpy(&node.words[i], p.arguments[i], 8);
  return SUCCESS;
}

static Status execute(const Node& node) try {
  const std::lock_guard guard(lock);
  const auto [module, kernel] = node.function;
  const char* fault = scheduler.run(*module, *kernel, node.words.data(), node.grid.x, node.grid.y);
  if (fault) snprintf(reason, sizeof reason, "in the kernel %s, %s", kernel->name, fault);
  return fault ? LAUNCH_FAILURE : SUCCESS;
} catch (const std::bad_alloc&) {
  return OUT_OF_MEMORY;
}

// The loader takes only files. It knows a library by its name, so no name is used twice.
static void* open_image(const ElfW(Ehdr) * image) {
  static unsigned long serial;
  const char* folder = getenv("TMPDIR");
  std::string path = std::string(folder && *folder ? folder : "/tmp") + "/anyshape-";
  path += std::to_string(__atomic_add_fetch(&serial, 1, __ATOMIC_RELAXED)) + "-XXXXXX";
  const ssize_t size = image->e_shoff + image->e_shnum * image->e_shentsize;  // the section headers come last
  const int file = mkstemp(path.data());
  const bool written = file >= 0 && write(file, image, size) == size;
  void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  if (!library) snprintf(reason, sizeof reason, "%s", written ? dlerror() : strerror(errno));
  if (file >= 0) close(file), unlink(path.c_str());
  return library;
}

#pragma GCC visibility push(default)
extern "C" {

const char* hipGetErrorString(int code) {
  switch (code) {
    case SUCCESS:
      return "no error";
    case INVALID_VALUE:
      return "invalid argument";
    case OUT_OF_MEMORY:
      return "out of memory";
    case INVALID_CONFIGURATION:
      return "invalid configuration argument";
    case INVALID_DEVICE:
      return "invalid device ordinal";
    case ILLEGAL_STATE:
      return "the operation cannot be performed in the present state";
    case NOT_FOUND:
      return "named symbol not found";
    case CAPTURE_UNSUPPORTED:
      return "operation not permitted when stream is capturing";
    case INVALID_IMAGE:
    case LAUNCH_FAILURE:
      return reason;
  }
  return "unknown error";
}

Status hipGetDevice(int* device) { return *device = 0, SUCCESS; }
Status hipSetDevice(int device) { return device ? INVALID_DEVICE : SUCCESS; }

// Memory

Status hipMalloc(void** address, size_t size) { return allocate(device_memory, address, size); }
Status hipFree(void* address) { return release(device_memory, address); }
Status hipHostMalloc(void** address, size_t size, unsigned) { return allocate(pinned_memory, address, size); }
Status hipHostFree(void* address) { return release(pinned_memory, address); }

Status hipMemcpyAsync(void* to, const void* source, size_t size, int kind, Stream stream) {
  if (capturing(stream)) return CAPTURE_UNSUPPORTED;
  if (kind < 0 || kind > 4 || (size && !(to && source))) return INVALID_VALUE;
  memmove(to, source, size);
  return SUCCESS;
}

// Modules and launches

Status hipModuleLoadData(Module** module, const void* image) {
  snprintf(reason, sizeof reason, "the image is no module of the emulator");
  void* library = memcmp(image, ELFMAG, SELFMAG) ? nullptr : open_image(static_cast<const ElfW(Ehdr)*>(image));
  void* entry = library ? dlsym(library, "emulated_module") : nullptr;
  if (!entry) return INVALID_IMAGE;
  *module = new Module{library, static_cast<const ModuleEntry*>(entry), {}};
  return SUCCESS;
}

Status hipModuleGetFunction(Function** function, Module* module, const char* name) {
  for (const KernelEntry* kernel = module->entry->kernels; kernel->name; ++kernel)
    if (!strcmp(kernel->name, name)) {
      *function = &module->functions.emplace_back(Function{module->entry, kernel});
      return SUCCESS;
    }
  return NOT_FOUND;
}

Status hipModuleUnload(Module* module) {
  const std::lock_guard guard(lock);
  dlclose(module->library);
  delete module;
  return SUCCESS;
}

Status hipModuleLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared, Stream stream, void** arguments,
                             void** extra) {
  Node node{};
  const KernelNodeParams p{{block_x, block_y, block_z}, extra, function, {grid_x, grid_y, grid_z}, arguments, shared};
  if (const Status status = describe(node, p)) return status;
  if (!capturing(stream)) return execute(node);
  capture.last = &capture.graph->nodes.emplace_back(node);
  return SUCCESS;
}

// Streams and graphs

Status hipStreamSynchronize(Stream stream) { return capturing(stream) ? CAPTURE_UNSUPPORTED : SUCCESS; }

// An event has always happened.
Status hipEventCreateWithFlags(char** event, unsigned) { return *event = new char, SUCCESS; }
Status hipEventDestroy(char* event) { return delete event, SUCCESS; }
Status hipEventRecord(char* event, Stream) { return event ? SUCCESS : INVALID_VALUE; }
Status hipEventSynchronize(char* event) { return event ? SUCCESS : INVALID_VALUE; }
Status hipStreamWaitEvent(Stream, char* event, unsigned flags) { return event && !flags ? SUCCESS : INVALID_VALUE; }

Status hipStreamBeginCapture(Stream stream, int mode) {
  if (!stream) return CAPTURE_UNSUPPORTED;
  if (mode < 0 || mode > 2) return INVALID_VALUE;
  if (capture.graph) return ILLEGAL_STATE;
  capture = {stream, new Graph, nullptr};
  return SUCCESS;
}

Status hipStreamGetCaptureInfo_v2(Stream stream, int* status, unsigned long long* id, Graph** graph, Node*** last,
                                  size_t* count) {
  *status = capturing(stream);
  if (id) *id = 1;
  if (graph) *graph = capture.graph;
  if (last) *last = &capture.last;
  if (count) *count = capture.last != nullptr;
  return SUCCESS;
}

Status hipStreamEndCapture(Stream stream, Graph** graph) {
  if (!capturing(stream)) return ILLEGAL_STATE;
  *graph = capture.graph;
  capture = {};
  return SUCCESS;
}

Status hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  *executable = new Graph;
  for (const Node& node : graph->nodes) (*executable)->nodes.emplace_back(node).origin = &node;
  return SUCCESS;
}

Status hipGraphExecKernelNodeSetParams(Graph* executable, const Node* origin, const KernelNodeParams* p) {
  for (Node& node : executable->nodes)
    if (node.origin == origin) return describe(node, *p);
  return INVALID_VALUE;
}

Status hipGraphLaunch(Graph* executable, Stream stream) {
  if (capturing(stream)) return CAPTURE_UNSUPPORTED;
  for (const Node& node : executable->nodes)
    if (const Status status = execute(node)) return status;
  return SUCCESS;
}

Status hipGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Status hipGraphExecDestroy(Graph* executable) { return delete executable, SUCCESS; }
}
#pragma GCC visibility pop
