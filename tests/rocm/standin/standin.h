// Three pretend AMD GPUs behind the C interfaces of HIP, hipRTC and HSA.
//
// Memory is memfds, a stream is a thread, and a kernel is compiled for the CPU with every access
// checked. As on hardware, touching memory that the GPU cannot reach aborts the process.
// GPUs 0 and 1 are peers and GPU 2 has no UUID. Only GPU 0 sees pinned memory at its own address.

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { GPUS = 3, PAGE = 4096 };
// An allocation begins this far into its file, as a fragment does in its dma-buf.
enum { MARGIN = 2 * PAGE };

enum {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_POINTER = 17, NO_DEVICE = 100,
  INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NO_BINARY = 209,
  INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, PEER_ALREADY_ENABLED = 704,
  ALREADY_REGISTERED = 712, NOT_REGISTERED = 713, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
};

enum Kind { DEVICE, MANAGED, POOLED, IMPORTED, PINNED };

struct Range {
  char* address;
  size_t size;
  size_t claimed;  // What an IPC handle said, which HIP believes.
  enum Kind kind;
  int gpu, file;
  uint32_t id;
  struct Range* next;
};

// In the HSA library. `memory_lock` guards `ranges`.
extern pthread_mutex_t memory_lock;
extern struct Range* ranges;
// A copy of the range at an address, with no address if there is none.
struct Range range_at(const void* address, bool believe_claims);

// In the HIP library.
extern __thread int current_gpu;
extern bool peer_enabled[GPUS][GPUS];
int noted(int status);  // Keeps a failure for hipGetLastError.
const char* architecture(int gpu);
void drain_streams(void);
// The other GPUs see pinned memory this far above its host address.
#define ALIAS ((uintptr_t)1 << 56)

// What hipRTC puts before the shared object that it has made.
struct CodeObject {
  char architecture[64];
  size_t size;
};
