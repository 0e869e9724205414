// libamdhip64: streams, events, and the copies and kernels that run on them.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

enum { MAX_WORDS = 160, MAX_STREAMS = 4096 };

struct Kernel {
  int gpu;
  void *module, *entry;
};

struct Work {
  void (*run)(struct Work*, int gpu);
  char *to, *from;
  uint64_t size, value, mask;
  struct Kernel* kernel;
  unsigned blocks, threads;
  int64_t words[MAX_WORDS];
  struct Work* next;
};

// Never freed, since an event may outlive its stream.
struct Stream {
  int gpu;
  enum { NOT_CAPTURING, CAPTURING, SPOILED } capture;
  bool started, destroyed;
  uint64_t queued, finished;
  struct Work *first, *last;
  pthread_cond_t changed;
};

struct Event {
  int gpu;
  struct Stream* stream;
  uint64_t after;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// The first ones are the GPUs' default streams.
static struct Stream streams[MAX_STREAMS] = {{0}, {1}, {2}};
static _Atomic int stream_count = GPUS;

static struct Stream* named(struct Stream* stream) {
  if (!stream) return &streams[current_gpu];
  return stream >= streams && stream < streams + stream_count && !stream->destroyed ? stream : NULL;
}

#define NEED_STREAM(stream) if (!(stream = named(stream))) return noted(INVALID_HANDLE)

static void* serve(void* argument) {
  struct Stream* stream = argument;
  pthread_mutex_lock(&lock);
  while (stream->first || !stream->destroyed) {
    struct Work* work = stream->first;
    if (!work) {
      pthread_cond_wait(&stream->changed, &lock);
      continue;
    }
    pthread_mutex_unlock(&lock);
    work->run(work, stream->gpu);
    pthread_mutex_lock(&lock);
    stream->first = work->next, ++stream->finished;
    free(work);
    pthread_cond_broadcast(&stream->changed);
  }
  pthread_mutex_unlock(&lock);
  return NULL;
}

static int enqueue(struct Stream* stream, struct Work work) {
  if (stream->capture) return noted(CAPTURE_UNSUPPORTED);
  struct Work* kept = memcpy(malloc(sizeof work), &work, sizeof work);
  pthread_mutex_lock(&lock);
  *(stream->first ? &stream->last->next : &stream->first) = kept;
  stream->last = kept, ++stream->queued;
  if (!stream->started) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, stream)) abort();
    pthread_detach(thread);
    stream->started = true;
  }
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

static int reached(struct Stream* stream, uint64_t count, bool wait) {
  pthread_mutex_lock(&lock);
  while (wait && stream->finished < count) pthread_cond_wait(&stream->changed, &lock);
  bool done = stream->finished >= count;
  pthread_mutex_unlock(&lock);
  return done ? SUCCESS : noted(NOT_READY);
}

void drain_streams(void) {
  for (int i = 0; i < stream_count; ++i) reached(&streams[i], streams[i].queued, true);
}

int hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 1, *greatest = -1, SUCCESS;
}

int hipStreamCreateWithPriority(struct Stream** stream, unsigned flags, int priority) {
  if (flags != 1) return noted(NOT_SUPPORTED);  // Streams that join the default one are not modelled.
  int index = stream_count++;
  if (index >= MAX_STREAMS) abort();
  *stream = &streams[index];
  (*stream)->gpu = current_gpu;
  return SUCCESS;
}

int hipStreamDestroy(struct Stream* stream) {
  if (!stream) return noted(INVALID_HANDLE);
  NEED_STREAM(stream);
  pthread_mutex_lock(&lock);
  stream->destroyed = true;
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

static int query(struct Stream* stream, bool wait) {
  NEED_STREAM(stream);
  if (stream->capture) return stream->capture = SPOILED, noted(CAPTURE_UNSUPPORTED);
  return reached(stream, stream->queued, wait);
}

int hipStreamQuery(struct Stream* stream) { return query(stream, false); }

int hipStreamSynchronize(struct Stream* stream) { return query(stream, true); }

int hipStreamBeginCapture(struct Stream* stream, int mode) {
  NEED_STREAM(stream);
  return stream->capture = CAPTURING, SUCCESS;
}

int hipStreamIsCapturing(struct Stream* stream, int* status) {
  NEED_STREAM(stream);
  return *status = stream->capture, SUCCESS;
}

int hipThreadExchangeStreamCaptureMode(int* mode) {
  static __thread int current;
  int previous = current;
  if (*mode < 0 || *mode > 2) return noted(INVALID_VALUE);
  return current = *mode, *mode = previous, SUCCESS;
}

int hipStreamEndCapture(struct Stream* stream, void** graph) {
  NEED_STREAM(stream);
  bool spoiled = stream->capture == SPOILED;
  stream->capture = NOT_CAPTURING, *graph = NULL;
  return spoiled ? noted(CAPTURE_INVALIDATED) : SUCCESS;
}

int hipEventCreateWithFlags(struct Event** event, unsigned flags) {
  const unsigned blocking = 1, no_timing = 2, release_to_system = 0x80000000;
  if (flags & ~(blocking | no_timing | release_to_system)) return noted(INVALID_VALUE);
  *event = malloc(sizeof **event);
  **event = (struct Event){current_gpu, &streams[current_gpu], 0};
  return SUCCESS;
}

int hipEventRecord(struct Event* event, struct Stream* stream) {
  NEED_STREAM(stream);
  if (event->gpu != stream->gpu) return noted(INVALID_HANDLE);
  event->stream = stream, event->after = stream->queued;
  return SUCCESS;
}

int hipEventQuery(struct Event* event) { return reached(event->stream, event->after, false); }

int hipEventSynchronize(struct Event* event) { return reached(event->stream, event->after, true); }

static void fault(const void* address) {
  fprintf(stderr, "Memory access fault by GPU on address %p\n", address);
  abort();
}

static bool holds(struct Range range, const char* address, size_t size) {
  return range.address && size <= range.size && address - range.address <= range.size - size;
}

static char* unaliased(char* address) { return (char*)((uintptr_t)address & ~ALIAS); }

static void copy(struct Work* work, int gpu) {
  char* sides[] = {work->to, work->from};
  for (int i = 0; i < 2; ++i) {
    struct Range range = range_at(sides[i], false);
    // Unknown memory is pageable, which only the caller's thread copies.
    if (range.address ? !holds(range, sides[i], work->size) : gpu >= 0) fault(sides[i]);
  }
  memmove(work->to, work->from, work->size);
}

int hipMemcpyAsync(char* to, char* from, size_t size, int kind, struct Stream* stream) {
  enum { ANY_DIRECTION = 4 };
  NEED_STREAM(stream);
  if (!to || !from || kind != ANY_DIRECTION) return noted(INVALID_VALUE);
  struct Work work = {copy, unaliased(to), unaliased(from), size};
  if (range_at(work.to, false).address && range_at(work.from, false).address)
    return enqueue(stream, work);
  int status = query(stream, true);
  if (!status) copy(&work, -1);
  return status;
}

static void fill(struct Work* work, int gpu) { memset(work->to, work->value, work->size); }

int hipMemsetAsync(char* to, int value, size_t size, struct Stream* stream) {
  NEED_STREAM(stream);
  if (!holds(range_at(to, false), to, size)) return noted(INVALID_VALUE);
  return enqueue(stream, (struct Work){fill, to, NULL, size, value});
}

static void write_word(struct Work* work, int gpu) { *(_Atomic uint64_t*)work->to = work->value; }

static void await_word(struct Work* work, int gpu) {
  while ((*(_Atomic uint64_t*)work->to & work->mask) < work->value) usleep(500);
}

static int on_word(struct Stream* stream, unsigned flags, struct Work work) {
  NEED_STREAM(stream);
  work.to = unaliased(work.to);
  if (flags || (uintptr_t)work.to % 8 || !holds(range_at(work.to, false), work.to, 8))
    return noted(INVALID_VALUE);
  return enqueue(stream, work);
}

int hipStreamWriteValue64(struct Stream* stream, char* word, uint64_t value, unsigned flags) {
  return on_word(stream, flags, (struct Work){write_word, word, .value = value});
}

// Only hipStreamWaitValueGte, which is 0.
int hipStreamWaitValue64(struct Stream* stream, char* word, uint64_t value, unsigned flags,
                         uint64_t mask) {
  return on_word(stream, flags, (struct Work){await_word, word, .value = value, .mask = mask});
}

int hipModuleLoadData(struct Kernel** module, const struct CodeObject* code) {
  if (strcmp(code->architecture, architecture(current_gpu))) return noted(NO_BINARY);
  char path[64];
  int file = memfd_create("code-object", MFD_CLOEXEC);  // Kept, so that no path repeats.
  if (write(file, code + 1, code->size) != (ssize_t)code->size) return noted(OUT_OF_MEMORY);
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  void* loaded = dlopen(path, RTLD_NOW);
  if (!loaded) return noted(INVALID_IMAGE);
  *module = malloc(sizeof **module);
  **module = (struct Kernel){current_gpu, loaded};
  return SUCCESS;
}

int hipModuleGetFunction(struct Kernel** kernel, struct Kernel* module, const char* name) {
  void* entry = dlsym(module->module, name);
  if (!entry) return noted(NOT_FOUND);
  *kernel = malloc(sizeof **kernel);
  **kernel = (struct Kernel){module->gpu, module->module, entry};
  return SUCCESS;
}

static bool kernel_reaches(int gpu, struct Range* range) {
  if (range->kind == PINNED) return gpu == 0;
  return range->gpu == gpu || peer_enabled[gpu][range->gpu];
}

static void launch(struct Work* work, int gpu) {
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  int count = 0;
  pthread_mutex_lock(&memory_lock);
  for (struct Range* range = ranges; range; range = range->next) ++count;
  char* bounds[2 * count + 1];
  count = 0;
  for (struct Range* range = ranges; range; range = range->next)
    if (kernel_reaches(gpu, range))
      bounds[count++] = range->address, bounds[count++] = range->address + range->size;
  pthread_mutex_unlock(&memory_lock);
  void (*run)(void*, unsigned, unsigned, int64_t*, size_t, char**, int) =
      dlsym(work->kernel->module, "standin_run");
  pthread_mutex_lock(&one_at_a_time);
  run(work->kernel->entry, work->blocks, work->threads, work->words, work->size, bounds, count);
  pthread_mutex_unlock(&one_at_a_time);
}

// Arguments come in `extra` alone, as AMD's documentation asks.
int hipModuleLaunchKernel(struct Kernel* kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                          struct Stream* stream, void** parameters, void** extra) {
  NEED_STREAM(stream);
  if (kernel->gpu != current_gpu || stream->gpu != current_gpu) return noted(INVALID_HANDLE);
  if (!blocks || !threads || threads > 1024 || (uint64_t)blocks * threads >> 32)
    return noted(INVALID_VALUE);
  if (grid_y * grid_z * block_y * block_z != 1 || shared || parameters) return noted(NOT_SUPPORTED);
  if (!extra || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3)
    return noted(INVALID_VALUE);
  struct Work work = {launch, .kernel = kernel, .blocks = blocks, .threads = threads};
  size_t size = *(size_t*)extra[3];
  if (size > sizeof work.words) return noted(NOT_SUPPORTED);
  memcpy(work.words, extra[1], work.size = size);
  return enqueue(stream, work);
}
