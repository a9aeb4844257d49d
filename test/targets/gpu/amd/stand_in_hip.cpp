// What makes the emulator's runtime a stand-in for libamdhip64: devices, streams, events, a log of the calls, and a way
// to make one fail. It is appended to the runtime, in which each function that is wrapped here has the prefix inner_.

static std::string calls, failing;
static int failure;
static std::set<void*> events, destroyed_streams;
static int version = 60342134;
static thread_local int current_device;

static int note(const char* name, long detail) {
  calls += std::string(name) + " " + std::to_string(detail) + " " + std::to_string(current_device) + "\n";
  return failing == name ? failure : 0;
}

static int note_on(const char* name, Stream stream) {
  const int code = note(name, long(stream));
  return destroyed_streams.count(stream) ? INVALID_VALUE : code;
}

#define ON_STREAM(name, parameters, work)                     \
  int name parameters {                                       \
    if (const int code = note_on(#name, stream)) return code; \
    return work;                                              \
  }
#define LOGGED(name, parameters, detail, work)                   \
  int name parameters {                                          \
    if (const int code = note(#name, long(detail))) return code; \
    return work;                                                 \
  }

#pragma GCC visibility push(default)
extern "C" {

const char* take_calls() {
  static std::string taken;
  taken = std::move(calls), calls.clear();
  return taken.c_str();
}
void make_fail(const char* name, int code) { failing = name, failure = code; }
void set_version(int number) { version = number; }
int live_allocations() { return device_memory.size() + pinned_memory.size() + events.size(); }

// The fields of a hipKernelNodeParams, as the runtime reads them.
void read_node_params(const KernelNodeParams* p, long* out) {
  for (long x : {long(p->block.x), long(p->block.y), long(p->block.z), long(p->extra), long(p->function),
                 long(p->grid.x), long(p->grid.y), long(p->grid.z), long(p->arguments), long(p->shared)})
    *out++ = x;
}

int hipGetDevice(int* device) { return *device = current_device, 0; }
int hipRuntimeGetVersion(int* number) { return *number = version, 0; }
LOGGED(hipGetDeviceCount, (int* count), 0, (*count = 2, 0))
LOGGED(hipSetDevice, (int device), device, unsigned(device) < 2 ? (current_device = device, 0) : INVALID_DEVICE)

// The offsets are those of gcnArchName and multiProcessorCount in hipDeviceProp_t.
int hipGetDevicePropertiesR0600(char* properties, int device) {
  strcpy(properties + 1160, device ? "gfx1100" : "gfx942:sramecc+:xnack-");
  *reinterpret_cast<int*>(properties + 388) = device ? 48 : 304;
  return note("hipGetDeviceProperties", device);
}

LOGGED(hipDeviceSynchronize, (), 0, capture.graph ? CAPTURE_UNSUPPORTED : SUCCESS)
LOGGED(hipStreamCreateWithFlags, (void** stream, unsigned flags), flags, (*stream = new char, 0))
LOGGED(hipEventCreateWithFlags, (void** event, unsigned flags), flags, (events.insert(*event = new char), 0))
LOGGED(hipStreamDestroy, (Stream stream), stream, !destroyed_streams.insert(stream).second)
ON_STREAM(hipEventRecord, (void* event, Stream stream), !events.count(event))
LOGGED(hipEventSynchronize, (void* event), 0, !events.count(event))
ON_STREAM(hipStreamWaitEvent, (Stream stream, void* event, unsigned flags), flags || !events.count(event))
LOGGED(hipEventDestroy, (void* event), 0, !events.erase(event))

LOGGED(hipMalloc, (void** p, size_t size), size, inner_hipMalloc(p, size))
LOGGED(hipHostMalloc, (void** p, size_t size, unsigned flags), flags, inner_hipHostMalloc(p, size, flags))
LOGGED(hipMemcpyAsync, (void* to, const void* from, size_t size, int kind, Stream stream),
       pinned_memory.count(to) || pinned_memory.count(const_cast<void*>(from)),
       inner_hipMemcpyAsync(to, from, size, kind, stream))
LOGGED(hipModuleLoadData, (Module * *module, const void* image), 0, inner_hipModuleLoadData(module, image))
LOGGED(hipModuleLaunchKernel,
       (Function * f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared,
        Stream stream, void** arguments, void** extra),
       stream, inner_hipModuleLaunchKernel(f, x, y, z, bx, by, bz, shared, stream, arguments, extra))
ON_STREAM(hipStreamSynchronize, (Stream stream), inner_hipStreamSynchronize(stream))
LOGGED(hipStreamBeginCapture, (Stream stream, int mode), mode, inner_hipStreamBeginCapture(stream, mode))
LOGGED(hipGraphInstantiateWithFlags, (Graph * *to, Graph* graph, unsigned long long flags), flags,
       inner_hipGraphInstantiateWithFlags(to, graph, flags))
LOGGED(hipGraphExecKernelNodeSetParams, (Graph * graph, const Node* node, const KernelNodeParams* p), 0,
       inner_hipGraphExecKernelNodeSetParams(graph, node, p))
ON_STREAM(hipGraphLaunch, (Graph * graph, Stream stream), inner_hipGraphLaunch(graph, stream))
}
#pragma GCC visibility pop
