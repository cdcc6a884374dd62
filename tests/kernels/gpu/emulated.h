// Enough of CUDA for a C++ compiler to run regraft's kernels, one thread at a time.
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__ static
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using half = _Float16;

#define VECTOR2(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  static name##2 make_##name##2(T x, T y) { return {x, y}; }
#define VECTOR4(name, T) \
  VECTOR2(name, T) \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  static name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR4(char, signed char) VECTOR4(uchar, uchar) VECTOR4(short, short) VECTOR4(ushort, ushort)
VECTOR4(int, int) VECTOR4(uint, uint) VECTOR4(float, float)
VECTOR2(longlong, long long) VECTOR2(ulonglong, unsigned long long) VECTOR2(double, double)

template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
template <class T> T atomicAdd(T* p, T x) { return std::exchange(*p, *p + x); }
template <class T> T atomicMin(T* p, T x) { return std::exchange(*p, min(*p, x)); }
template <class T> T atomicMax(T* p, T x) { return std::exchange(*p, max(*p, x)); }
template <class T> T atomicCAS(T* p, T old, T x) { return std::exchange(*p, *p == old ? x : *p); }

// These stand for the functions that are written in PTX.
static void add_float32(float* p, float x) { *p += x; }
static void add_float16(ushort* p, ushort x) { *(half*)p = float(*(half*)p) + float(*(half*)&x); }
static void add_bfloat16(ushort* p, ushort x) {
  uint left = uint(*p) << 16, right = uint(x) << 16;
  *(float*)&left += *(float*)&right;
  *p = (left + 0x7FFF + (left >> 16 & 1)) >> 16;
}
template <class T, class... Lanes> void add_lanes(void (*add)(T*, T), void* p, Lanes... lanes) {
  if ((uintptr_t)p % (sizeof(T) * sizeof...(lanes))) __builtin_trap();
  T* at = (T*)p;
  (add(at++, lanes), ...);
}

static struct { uint x; } blockIdx, threadIdx;
static ucontext_t scheduler, *running;
static const std::function<void()>* body;
static uint unfinished;

static void __syncthreads() { swapcontext(running, &scheduler); }

// Blocks and threads run last to first, so that nothing is right by keeping the index order.
static void run_block(uint threads) {
  constexpr size_t kStack = 1 << 15;
  static std::vector<char> stacks(1024 * kStack);
  std::vector<ucontext_t> contexts(threads);
  for (uint at = 0; at < threads; ++at) {
    getcontext(&contexts[at]);
    contexts[at].uc_stack = {&stacks[at * kStack], 0, kStack};
    contexts[at].uc_link = &scheduler;
    makecontext(&contexts[at], [] { (*body)(), --unfinished; }, 0);
  }
  for (unfinished = threads; unfinished;) {
    for (threadIdx.x = threads; threadIdx.x--;) {
      swapcontext(&scheduler, running = &contexts[threadIdx.x]);
    }
    if (unfinished && unfinished != threads) __builtin_trap();  // Some missed a barrier.
  }
}

template <class... Parameters, size_t... at>
void call(void (*kernel)(Parameters...), uint64_t* arguments, std::index_sequence<at...>) {
  kernel(*(Parameters*)&arguments[at]...);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), uint blocks, uint threads, uint64_t* arguments) {
  std::function<void()> thread = [&] {
    call(kernel, arguments, std::index_sequence_for<Parameters...>());
  };
  body = &thread;
  for (blockIdx.x = blocks; blockIdx.x--;) run_block(threads);
}
