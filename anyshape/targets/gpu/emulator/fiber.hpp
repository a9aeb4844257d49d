// Fibers: stacks that take turns on one thread.
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call for the signal mask, which costs thirty times as much as all of this.
asm(R"(
  .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);

struct Context {
  void* top;

  void prepare(char* stack, size_t size, void (*body)()) {
    void** frame = reinterpret_cast<void**>(stack + size) - 8;  // six registers, the entry point, a return address
    frame[6] = reinterpret_cast<void*>(body);
    frame[7] = nullptr;
    top = frame;
  }
  void switch_to(Context& other) { switch_stack(&top, other.top); }
};

#else

struct Context {
  ucontext_t state;

  void prepare(char* stack, size_t size, void (*body)()) {
    getcontext(&state);
    state.uc_stack = {};
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = size;
    makecontext(&state, body, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};

#endif

// A fiber lasts as long as the process, and its body never returns.
struct Fiber : Context {
  static constexpr size_t STACK = 512 << 10, GUARD = 64 << 10;

  Fiber(void (*body)(), int number) {
    void* stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) throw std::bad_alloc();
    mprotect(stack, GUARD, PROT_NONE);
    prepare(static_cast<char*>(stack), STACK - number % 64 * 448, body);  // staggered, to spread over the cache's sets
  }
};
