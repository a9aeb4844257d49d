// The library that onnxruntime loads. It fills in onnxruntime's tables of functions, calls compiled plans, and hands
// every other request to callbacks.py. It needs no header of onnxruntime, Python or libc, so one build serves every
// version of each.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

void* calloc(size_t count, size_t size);
void free(void* block);
void* memcpy(void* to, const void* from, size_t size);

// onnxruntime's C API. Its tables only ever grow at the end, so a function keeps its slot.

enum { API_VERSION = 24 };
enum {
  CREATE_STATUS = 0,
  GET_DATA = 51,
  GET_INPUT = 90,
  GET_OUTPUT = 91,
  DEVICE_TYPE = 307,
  GET_EP_API = 317,
  GET_SHAPE = 414
};
enum { CREATE_EP_DEVICE = 0 };  // in the table that GET_EP_API gives
enum { FAIL = 1, CPU_DEVICE = 0 };

typedef void* Status;  // null for success
typedef void* Handle;  // to an object of onnxruntime's

typedef struct {
  void* const* (*get_api)(uint32_t version);
} ApiBase;

static void* const* api;

#define API(slot, result, ...) ((result (*)(__VA_ARGS__))api[slot])
#define TRY(call)                \
  do {                           \
    Status failure = (call);     \
    if (failure) return failure; \
  } while (0)

// What kernel.py tells us of a compiled subgraph.

typedef struct {
  size_t index;  // among the fused node's inputs, or its outputs
  size_t element_size;
  size_t rank, is_late;  // as the plan has them
} Port;

typedef int64_t (*Entry)(int64_t* frame);  // see targets/plan/abi.py

typedef struct {
  size_t input_count, output_count;
  const Port* ports;   // the inputs, and then the outputs
  Entry measure, run;  // null where we may not call them. Python may change `measure` at any time
  const int64_t* blank_frame;
  size_t frame_words, addresses_at, dims_at;
  int64_t* fault;      // the fault word, and above it the overflow word
  int64_t fault_mask;  // the bits of those for which Python must repeat a run
  bool is_running;     // the plan has one arena
} Plan;

// Each of our tables ends in null slots, for the optional functions that we lack and those of later versions.
enum { SPARE_SLOTS = 64 };

typedef struct Kernel {  // an OrtNodeComputeInfo
  uint32_t version;
  Status (*create_state)(struct Kernel*, Handle context, void** state);
  Status (*compute)(struct Kernel*, void* state, Handle context);
  void (*release_state)(struct Kernel*, void* state);
  void* spare[SPARE_SLOTS];
  Plan* plan;
} Kernel;

typedef struct Provider {  // an OrtEp
  uint32_t version;
  const char* (*name)(const void*);
  Status (*get_capability)(struct Provider*, Handle graph, Handle claims);
  Status (*compile)(struct Provider*, Handle* graphs, Handle* nodes, size_t count, Kernel** kernels, Handle* saved);
  void (*release_kernels)(struct Provider*, Kernel** kernels, size_t count);
  void* spare[SPARE_SLOTS];
} Provider;

typedef struct Factory {  // an OrtEpFactory
  uint32_t version;
  const char* (*name)(const void*);
  const char* (*vendor)(const void*);
  Status (*get_devices)(struct Factory*, Handle* present, size_t count, Handle* ours, size_t room, size_t* used);
  Status (*create)(struct Factory*, Handle* devices, Handle* metadata, size_t count, Handle options, Handle logger,
                   Provider** made);
  void (*release)(struct Factory*, Provider*);
  uint32_t (*vendor_id)(const void*);
  const char* (*release_name)(const void*);
  void *validate_compiled_model, *create_allocator, *release_allocator;
  Status (*create_data_transfer)(struct Factory*, Handle* made);
  bool (*is_stream_aware)(const void*);
  void* spare[SPARE_SLOTS];
} Factory;

// Python's side, which callbacks.py fills in.

// A callback stores its status through `reply`. One that does not has been cut short by a signal's handler, and the
// application must get that exception once onnxruntime has returned.
typedef void (*Callback)(Status* reply, const void* self, const void* a, const void* b);

EXPORT struct {
  const char *name, *version;
  Callback create, claim, bind, compute;
  Callback release;              // null once Python starts to shut down, which may be before a session is destroyed
  void *escaped_type, *escaped;  // that exception, unless it came before the callback could catch it
  int (*Py_AddPendingCall)(int (*)(void*), void*);
  void (*PyErr_SetObject)(void* type, void* value);
  void (*PyErr_SetInterrupt)(void);
  void* const* api;
} anyshape_python;

static Status failed(const char* message) { return API(CREATE_STATUS, Status, int, const char*)(FAIL, message); }

static int raise_again(void* exception) {
  anyshape_python.PyErr_SetObject(anyshape_python.escaped_type, exception);
  return -1;
}

static Status ask(Callback callback, const void* self, const void* a, const void* b) {
  Status reply = &reply;
  callback(&reply, self, a, b);
  if (reply != &reply) return reply;
  void* escaped = __atomic_exchange_n(&anyshape_python.escaped, NULL, __ATOMIC_RELAXED);
  if (escaped)
    anyshape_python.Py_AddPendingCall(raise_again, escaped);
  else
    anyshape_python.PyErr_SetInterrupt();
  return failed("anyshape was interrupted");
}

static void release(const void* object) {
  Status unused;
  if (anyshape_python.release) anyshape_python.release(&unused, object, NULL, NULL);
}

// Running a subgraph

typedef struct {
  char* data;
  size_t rank;
  const int64_t* dims;
} Tensor;

static size_t bytes_of(const Tensor* tensor, const Port* port) {
  size_t bytes = port->element_size;
  for (size_t axis = 0; axis < tensor->rank; axis++) bytes *= tensor->dims[axis];
  return bytes;
}

// An empty tensor has no address, but a kernel that meets a bad index into one still reads an element.
static Status locate(Handle value, Tensor* tensor) {
  static int64_t nothing[32];
  TRY(API(GET_DATA, Status, Handle, char**)(value, &tensor->data));
  if (!tensor->data) tensor->data = (char*)nothing;
  return NULL;
}

static Status get_input(Handle context, const Port* port, Tensor* input) {
  Handle value;
  int type;
  TRY(API(GET_INPUT, Status, Handle, size_t, Handle*)(context, port->index, &value));
  TRY(API(GET_SHAPE, Status, Handle, int*, const int64_t**, size_t*)(value, &type, &input->dims, &input->rank));
  return locate(value, input);
}

// Finds onnxruntime's buffer for an output whose shape is known.
static Status get_output(Handle context, const Port* port, Tensor* output) {
  Handle value;
  TRY(API(GET_OUTPUT, Status, Handle, size_t, const int64_t*, size_t, Handle*)(context, port->index, output->dims,
                                                                               output->rank, &value));
  return locate(value, output);
}

static Status copy_output(Handle context, const Port* port, Tensor result) {
  Tensor output = result;
  TRY(get_output(context, port, &output));
  memcpy(output.data, result.data, bytes_of(&result, port));
  return NULL;
}

// Whether the plan takes inputs of these shapes. If so, the outputs get their dims, which lie in the frame.
static bool fits(const Plan* plan, Entry measure, Tensor* tensors, int64_t* frame) {
  memcpy(frame, plan->blank_frame, 8 * plan->frame_words);
  int64_t* dims = frame + plan->dims_at;
  for (size_t i = 0; i < plan->input_count + plan->output_count; dims += plan->ports[i++].rank) {
    if (i >= plan->input_count)
      tensors[i] = (Tensor){NULL, plan->ports[i].rank, dims};
    else if (tensors[i].rank != plan->ports[i].rank)
      return false;
    else if (tensors[i].rank)
      memcpy(dims, tensors[i].dims, 8 * tensors[i].rank);
  }
  return measure(frame) == 0;
}

// I/O binding lets an output share memory with another tensor, which kernels count on never happening.
static bool overlap(const Plan* plan, const Tensor* tensors) {
  size_t count = plan->input_count + plan->output_count;
  uintptr_t starts[count], ends[count];
  for (size_t i = 0; i < count; i++) {
    starts[i] = (uintptr_t)tensors[i].data;
    ends[i] = starts[i] + (plan->ports[i].is_late ? 0 : bytes_of(&tensors[i], &plan->ports[i]));
    for (size_t j = 0; i >= plan->input_count && j < i; j++)
      if (starts[i] < ends[j] && starts[j] < ends[i]) return true;
  }
  return false;
}

// Whether the plan has been run, with no Python and so without the GIL. Late outputs then get their `status`.
static bool run(Plan* plan, Handle context, Tensor* tensors, int64_t* frame, Status* status) {
  if (!plan->run || overlap(plan, tensors) || __atomic_test_and_set(&plan->is_running, __ATOMIC_ACQUIRE)) return false;
  size_t count = plan->input_count + plan->output_count;
  int64_t* addresses = frame + plan->addresses_at;
  for (size_t i = 0; i < count; i++) addresses[i] = (intptr_t)tensors[i].data;
  *plan->fault = 0;
  bool succeeded = plan->run(frame) == 0 && (*plan->fault & __atomic_load_n(&plan->fault_mask, __ATOMIC_RELAXED)) == 0;
  for (size_t i = plan->input_count; succeeded && !*status && i < count; i++) {
    tensors[i].data = (char*)addresses[i];
    if (plan->ports[i].is_late) *status = copy_output(context, &plan->ports[i], tensors[i]);
  }
  __atomic_clear(&plan->is_running, __ATOMIC_RELEASE);
  return succeeded;
}

// Python gets tensors as words: how many words follow, and then each tensor's address, rank and dims.
static Status run_in_python(Plan* plan, Handle context, const Tensor* tensors, size_t count) {
  size_t total = 2 * count;
  for (size_t i = 0; i < count; i++) total += tensors[i].rank;
  int64_t words[1 + total], *word = words;
  *word++ = total;
  for (size_t i = 0; i < count; i++) {
    *word++ = (intptr_t)tensors[i].data;
    *word++ = tensors[i].rank;
    for (size_t axis = 0; axis < tensors[i].rank; axis++) *word++ = tensors[i].dims[axis];
  }
  return ask(anyshape_python.compute, plan, context, words);
}

// A run changes nothing but its outputs. So whatever the plan cannot do alone goes to `Model.run` from the start: a
// GPU's copies, a call that overlaps another, inputs of another kind, and an error to be put into words.
static Status compute(Kernel* kernel, void* state, Handle context) {
  Plan* plan = kernel->plan;
  size_t inputs = plan->input_count, count = inputs + plan->output_count;
  Tensor tensors[count];
  for (size_t i = 0; i < inputs; i++) TRY(get_input(context, &plan->ports[i], &tensors[i]));
  Entry measure = __atomic_load_n(&plan->measure, __ATOMIC_ACQUIRE);
  int64_t frame[measure ? plan->frame_words : 1];
  if (!measure || !fits(plan, measure, tensors, frame)) return run_in_python(plan, context, tensors, inputs);
  bool any_late = false;
  for (size_t i = inputs; i < count; i++) {
    if (plan->ports[i].is_late)
      any_late = true;
    else
      TRY(get_output(context, &plan->ports[i], &tensors[i]));
  }
  Status status = NULL;
  if (run(plan, context, tensors, frame, &status)) return status;
  return run_in_python(plan, context, tensors, any_late ? inputs : count);
}

// For Python to hand over outputs for which it got no buffers, as each one's address, rank and dims.
EXPORT Status anyshape_copy_outputs(const Plan* plan, Handle context, const int64_t* words) {
  for (size_t i = 0; i < plan->output_count; i++, words += 2 + words[1])
    TRY(copy_output(context, &plan->ports[plan->input_count + i], (Tensor){(char*)words[0], words[1], words + 2}));
  return NULL;
}

static Status create_state(Kernel* kernel, Handle context, void** state) {
  *state = NULL;
  return NULL;
}

static void release_state(Kernel* kernel, void* state) {}

// A session's provider

static const char* name(const void* self) { return anyshape_python.name; }

static Status get_capability(Provider* provider, Handle graph, Handle claims) {
  return ask(anyshape_python.claim, provider, graph, claims);
}

// The subgraphs were compiled as they were claimed, since only then can one still be left to onnxruntime.
static Status compile(Provider* provider, Handle* graphs, Handle* nodes, size_t count, Kernel** kernels,
                      Handle* saved) {
  for (size_t i = 0; i < count; i++) {
    if (!(kernels[i] = calloc(1, sizeof(Kernel)))) return failed("out of memory");
    kernels[i]->version = API_VERSION;
    kernels[i]->create_state = create_state;
    kernels[i]->compute = compute;
    kernels[i]->release_state = release_state;
    TRY(ask(anyshape_python.bind, provider, nodes[i], &kernels[i]->plan));
  }
  return NULL;
}

static void release_kernels(Provider* provider, Kernel** kernels, size_t count) {
  for (size_t i = 0; i < count; i++) {
    release(kernels[i]->plan);
    free(kernels[i]);
  }
}

// The factory

// To onnxruntime we are a provider for the CPU, even when the kernels run on a GPU: all its tensors stay on the host.
static Status get_devices(Factory* factory, Handle* present, size_t count, Handle* ours, size_t room, size_t* used) {
  Status (*create)(Factory*, Handle, Handle, Handle, Handle*) = API(GET_EP_API, void**, void)()[CREATE_EP_DEVICE];
  *used = 0;
  for (size_t i = 0; i < count && room > 0; i++) {
    if (API(DEVICE_TYPE, int, Handle)(present[i]) == CPU_DEVICE) {
      TRY(create(factory, present[i], NULL, NULL, ours));
      *used = 1;
      break;
    }
  }
  return NULL;
}

static Status create_provider(Factory* factory, Handle* devices, Handle* metadata, size_t count, Handle options,
                              Handle logger, Provider** made) {
  Provider* provider = calloc(1, sizeof(Provider));
  if (!provider) return failed("out of memory");
  provider->version = API_VERSION;
  provider->name = name;
  provider->get_capability = get_capability;
  provider->compile = compile;
  provider->release_kernels = release_kernels;
  Status status = ask(anyshape_python.create, provider, options, NULL);
  if (status)
    free(provider);
  else
    *made = provider;
  return status;
}

static void release_provider(Factory* factory, Provider* provider) {
  release(provider);
  free(provider);
}

static const char* vendor(const void* self) { return "anyshape"; }
static uint32_t vendor_id(const void* self) { return 0; }
static const char* release_name(const void* self) { return anyshape_python.version; }
static bool is_stream_aware(const void* self) { return false; }

static Status create_data_transfer(Factory* factory, Handle* made) {
  *made = NULL;
  return NULL;
}

static Factory factory = {
    .version = API_VERSION,
    .name = name,
    .vendor = vendor,
    .get_devices = get_devices,
    .create = create_provider,
    .release = release_provider,
    .vendor_id = vendor_id,
    .release_name = release_name,
    .create_data_transfer = create_data_transfer,
    .is_stream_aware = is_stream_aware,
};

EXPORT Status CreateEpFactories(const char* registered_as, const ApiBase* base, Handle logger, Factory** factories,
                                size_t room, size_t* count) {
  if (!(api = base->get_api(API_VERSION))) {
    api = base->get_api(1);
    return failed("anyshape's provider needs onnxruntime 1.24 or later");
  }
  if (!anyshape_python.create)
    return failed("anyshape's provider works only in the Python process that called get_library_path()");
  anyshape_python.api = api;
  factories[0] = &factory;
  *count = 1;
  return NULL;
}

EXPORT Status ReleaseEpFactory(Factory* released) { return NULL; }
