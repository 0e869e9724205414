// Goes before a kernel's source, so that g++ compiles it. Threads run one after another.
// The compiler calls __asan_* before each access, which checks its bounds and its alignment.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
template <typename T> __forceinline__ T min(T a, T b) { return b < a ? b : a; }

// A block's threads run from the last to the first, so thread 0 finds that the rest have finished.
#define __syncthreads()
#define __threadfence()
#define __threadfence_system()
__forceinline__ unsigned atomicExch(unsigned* at, unsigned value) {
  unsigned old = *at;
  return *at = value, old;
}
__forceinline__ unsigned atomicInc(unsigned* at, unsigned most) {
  return atomicExch(at, *at >= most ? 0 : *at + 1);
}

namespace standin {
struct Packed { int64_t words[160]; };
static char **bounds, **recent[2];
static int count;

UNCHECKED static inline bool within(char** pair, char* at, int size) {
  return at >= pair[0] && at <= pair[1] - size;
}

UNCHECKED static inline void check(void* address, int size, bool store) {
  char* at = (char*)address;
  if ((uintptr_t)at % size == 0) {
    if (recent[store] && within(recent[store], at, size)) return;
    if ((uintptr_t)(at - (char*)__builtin_frame_address(0)) < 4096) return;  // A local variable.
    for (int i = 0; i < count; i += 2)
      if (within(bounds + i, at, size)) return (void)(recent[store] = bounds + i);
  }
  fprintf(stderr, "Memory access fault by GPU on address %p\n", at);
  abort();
}
}  // namespace standin

#define CHECKS(size) \
  extern "C" UNCHECKED void __asan_load##size##_noabort(void* at) { standin::check(at, size, 0); } \
  extern "C" UNCHECKED void __asan_store##size##_noabort(void* at) { standin::check(at, size, 1); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)

// Every kernel takes one struct, and ignores the words past its end.
extern "C" UNCHECKED void standin_run(void (*kernel)(...), unsigned blocks, unsigned threads,
                                      int64_t* w, size_t, char** bounds, int count) {
  standin::bounds = bounds, standin::count = count, standin::recent[0] = standin::recent[1] = 0;
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) kernel(*(standin::Packed*)w);
}
