// Enough of CUDA for a C++ compiler to run a kernel, one thread at a time.
#include <math.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <utility>

#define __global__
#define __device__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf
#define __logf logf
#define __sinf sinf
#define __cosf cosf
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_INF double(INFINITY)
#define CUDART_NAN double(NAN)
// The emulation's own accesses need no check.
#define UNCHECKED __attribute__((no_sanitize_address)) static

using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using half = _Float16;

struct nv_bfloat16 {
  ushort bits;
  nv_bfloat16() = default;
  template <class T> nv_bfloat16(T number) {
    uint wide = __builtin_bit_cast(uint, float(number));
    bits = number != number ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};
#define __float2half_rn half
#define __float2bfloat16_rn nv_bfloat16

#define VECTOR2(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  static name##2 make_##name##2(T x, T y) { return {x, y}; }
#define VECTOR4(name, T) \
  VECTOR2(name, T) \
  struct name##3 { T x, y, z; }; \
  static name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  static name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR4(char, signed char) VECTOR4(uchar, uchar) VECTOR4(short, short) VECTOR4(ushort, ushort)
VECTOR4(int, int) VECTOR4(uint, uint) VECTOR4(float, float)
VECTOR4(longlong, long long) VECTOR4(ulonglong, unsigned long long) VECTOR4(double, double)
VECTOR4(half, half) VECTOR4(nv_bfloat16, nv_bfloat16)

template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
static int __ffs(uint bits) { return __builtin_ffs(bits); }

// A test may ask to be told the address of each atomic.
extern "C" { void (*on_atomic)(void*); }
template <class T, class U> T atomically(T* p, U x) {
  if (on_atomic) on_atomic(p);
  return std::exchange(*p, x);
}
template <class T> T atomicAdd(T* p, T x) { return atomically(p, *p + x); }
template <class T> T atomicMin(T* p, T x) { return atomically(p, min(*p, x)); }
template <class T> T atomicMax(T* p, T x) { return atomically(p, max(*p, x)); }
template <class T> T atomicCAS(T* p, T old, T x) { return atomically(p, *p == old ? x : *p); }

// These stand for the `red` instructions of PTX.
static size_t __cvta_generic_to_global(void* p) { return (size_t)p; }
static void add_f32(float* p, float x) { *p += x; }
static void add_f16(ushort* p, ushort x) { *(half*)p = float(*(half*)p) + float(*(half*)&x); }
static void add_bf16(ushort* p, ushort x) {
  uint left = uint(*p) << 16, right = uint(x) << 16;
  *(float*)&left += *(float*)&right;
  *p = (left + 0x7FFF + (left >> 16 & 1)) >> 16;
}
static void add_f16x2(uint* p, uint x) { add_f16((ushort*)p, x), add_f16((ushort*)p + 1, x >> 16); }
static void add_bf16x2(uint* p, uint x) {
  add_bf16((ushort*)p, x), add_bf16((ushort*)p + 1, x >> 16);
}
template <class T, class... Lanes> void add_lanes(void (*add)(T*, T), size_t p, Lanes... lanes) {
  if (p % (sizeof(T) * sizeof...(lanes))) __builtin_trap();
  T* at = (T*)p;
  (add(at++, lanes), ...);
}

constexpr uint kWarp = 32, kMostThreads = 1024;
enum State { kReady, kAtBarrier, kFinished };

// Switching by `__builtin_longjmp` needs no system call, unlike `swapcontext`.
struct Fiber {
  void* resumption[5];
  State state;
  bool is_exchanging;
  uint64_t offered;
  char stack[1 << 15];
};

static uint3 blockIdx, threadIdx, blockDim;
static Fiber scheduler, fibers[kMostThreads], *running;
static void (*body)(void**);
static void** arguments;

__attribute__((noinline)) UNCHECKED void resume(Fiber* to) { __builtin_longjmp(to->resumption, 1); }

__attribute__((noinline)) UNCHECKED void switch_from(Fiber* from, Fiber* to) {
  if (!__builtin_setjmp(from->resumption)) resume(to);
}

UNCHECKED void suspend(State state) { running->state = state, switch_from(running, &scheduler); }
UNCHECKED void serve() { for (;;) suspend(kFinished), body(arguments); }

__attribute__((noinline)) UNCHECKED void start(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber->stack, 0, sizeof fiber->stack};
  makecontext(&context, serve, 0);
  running = fiber;
  if (!__builtin_setjmp(scheduler.resumption)) setcontext(&context);
}

static void __syncthreads() { suspend(kAtBarrier); }
static void __syncwarp(uint = ~0u) { suspend(kReady); }
static uint __activemask() { return ~0u; }

// Offers `value` to the other threads of the warp, and lets `read` look at theirs.
template <class T, class Read> auto exchange(T value, Read read) {
  uint rank = running - fibers;
  running->offered = 0, memcpy(&running->offered, &value, sizeof value);
  running->is_exchanging = true;
  __syncwarp();
  auto result = read(&fibers[rank - rank % kWarp], rank % kWarp);
  __syncwarp();
  running->is_exchanging = false;
  return result;
}

template <class T> T __shfl_sync(uint, T value, uint from, uint width = kWarp) {
  return exchange(value, [=](Fiber* warp, uint lane) {
    return *(T*)&warp[lane - lane % width + from % width].offered;
  });
}

template <class T> T __shfl_down_sync(uint, T value, uint delta, uint width = kWarp) {
  return exchange(value, [=](Fiber* warp, uint lane) {
    return *(T*)&warp[lane % width + delta < width ? lane + delta : lane].offered;
  });
}

template <class T> uint __match_any_sync(uint, T value) {
  return exchange(value, [](Fiber* warp, uint lane) {
    uint peers = 0;
    for (uint at = 0; at < kWarp; ++at) {
      peers |= uint(warp[at].is_exchanging && warp[at].offered == warp[lane].offered) << at;
    }
    return peers;
  });
}

// Blocks and threads run last to first, so that nothing is right by keeping the index order.
UNCHECKED void run_warp(uint first, uint end) {
  for (bool is_busy = true; std::exchange(is_busy, false);) {
    for (uint rank = end; rank-- > first;) {
      if ((running = &fibers[rank])->state != kReady) continue;
      uint row = rank / blockDim.x;
      threadIdx = {rank % blockDim.x, row % blockDim.y, row / blockDim.y};
      switch_from(&scheduler, running);
      is_busy = true;
    }
  }
}

UNCHECKED void run_block(uint threads) {
  for (uint waiting = threads; waiting;) {
    for (uint rank = 0; rank < threads; ++rank) fibers[rank].state = kReady;
    for (uint warp = (threads + kWarp - 1) / kWarp; warp--;) {
      run_warp(warp * kWarp, min(warp * kWarp + kWarp, threads));
    }
    waiting = 0;
    for (uint rank = 0; rank < threads; ++rank) waiting += fibers[rank].state == kAtBarrier;
    if (waiting && waiting != threads) __builtin_trap();  // Some missed a barrier.
  }
}

template <class... Parameters, size_t... at>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<at...>) {
  kernel(*(Parameters*)arguments[at]...);
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, std::index_sequence_for<Parameters...>());
}

// `sizes` are the three of the grid, then the three of a block.
UNCHECKED void launch(void (*thread)(void**), const uint* sizes, void** addresses) {
  body = thread, arguments = addresses, blockDim = {sizes[3], sizes[4], sizes[5]};
  uint threads = blockDim.x * blockDim.y * blockDim.z;
  for (static uint started = 0; started < threads; ++started) start(&fibers[started]);
  for (blockIdx.z = sizes[2]; blockIdx.z--;) {
    for (blockIdx.y = sizes[1]; blockIdx.y--;) {
      for (blockIdx.x = sizes[0]; blockIdx.x--;) run_block(threads);
    }
  }
}

#define ENTRY(kernel)                                                       \
  extern "C" void launch_##kernel(const uint* sizes, void** addresses) {    \
    launch([](void** arguments) { call(kernel, arguments); }, sizes, addresses); \
  }
