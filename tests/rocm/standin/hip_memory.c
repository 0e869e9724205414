// libamdhip64: allocations, pinning and IPC.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "standin.h"

static void add(struct Range range) {
  static uint32_t last_id;
  struct Range* kept = malloc(sizeof range);
  pthread_mutex_lock(&memory_lock);
  range.id = ++last_id, range.next = ranges;
  *kept = range, ranges = kept;
  pthread_mutex_unlock(&memory_lock);
}

// False unless a range of one of these kinds begins there.
static bool drop(void* address, enum Kind first, enum Kind last) {
  drain_streams();
  pthread_mutex_lock(&memory_lock);
  struct Range** link = &ranges;
  while (*link && ((*link)->address != address || (*link)->kind < first || (*link)->kind > last))
    link = &(*link)->next;
  struct Range* range = *link;
  if (range) *link = range->next;
  pthread_mutex_unlock(&memory_lock);
  if (!range) return false;
  if (range->kind != PINNED) munmap(range->address, range->size), close(range->file);
  free(range);
  return true;
}

static int map(void** address, struct Range range) {
  range.address = mmap(NULL, range.size, PROT_READ | PROT_WRITE, MAP_SHARED, range.file, MARGIN);
  if (range.address == MAP_FAILED) return close(range.file), noted(OUT_OF_MEMORY);
  add(range);
  *address = range.address;
  return SUCCESS;
}

static int allocate(void** address, size_t size, enum Kind kind) {
  *address = NULL;
  if (!size) return SUCCESS;
  if (size > (size_t)1 << 32) return noted(OUT_OF_MEMORY);
  int file = memfd_create("hip-standin", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, MARGIN + size)) return noted(OUT_OF_MEMORY);
  int status = map(address, (struct Range){NULL, size, size, kind, current_gpu, file});
  if (!status) memset(*address, 0xA5, size);  // New memory is not zeroed.
  return status;
}

int hipMalloc(void** address, size_t size) { return allocate(address, size, DEVICE); }

int hipMallocManaged(void** address, size_t size, unsigned flags) {
  return allocate(address, size, MANAGED);
}

int hipMallocAsync(void** address, size_t size, void* stream) {
  return allocate(address, size, POOLED);
}

int hipFree(void* address) {
  return !address || drop(address, DEVICE, POOLED) ? SUCCESS : noted(INVALID_VALUE);
}

int hipHostRegister(void* address, size_t size, unsigned flags) {
  if (!address || !size) return noted(INVALID_VALUE);
  if (range_at(address, false).address) return noted(ALREADY_REGISTERED);
  add((struct Range){address, size, size, PINNED, current_gpu, -1});
  return SUCCESS;
}

int hipHostUnregister(void* address) {
  return drop(address, PINNED, PINNED) ? SUCCESS : noted(NOT_REGISTERED);
}

int hipHostGetDevicePointer(void** alias, void* address, unsigned flags) {
  if (flags || range_at(address, false).kind != PINNED) return noted(INVALID_VALUE);
  *alias = (void*)((uintptr_t)address + (current_gpu ? ALIAS : 0));
  return SUCCESS;
}

int hipMemGetAddressRange(void** base, size_t* size, void* address) {
  struct Range range = range_at(address, true);
  if (!range.address) return noted(NOT_FOUND);
  *base = range.address, *size = range.claimed;
  return SUCCESS;
}

struct Attributes {
  int type, gpu;
  void *device_address, *host_address;
  int managed;
  unsigned flags;
};

int hipPointerGetAttributes(struct Attributes* out, void* address) {
  if (!address) return noted(INVALID_VALUE);
  struct Range range = range_at(address, true);
  int type = range.kind == PINNED ? 1 : range.kind == MANAGED ? 3 : 2;
  *out = range.address ? (struct Attributes){type, range.gpu, address, NULL, type == 3}
                       : (struct Attributes){0, -2};
  return SUCCESS;
}

enum { SYNC_MEMOPS = 6, BUFFER_ID = 7, IS_MANAGED = 8 };

// Like ROCm 6, it cannot say whether memory is fit for IPC, or is from a pool.
int hipPointerGetAttribute(void* value, int attribute, void* address) {
  struct Range range = range_at(address, true);
  if (!range.address) return noted(INVALID_VALUE);
  if (attribute == BUFFER_ID) *(uint32_t*)value = range.id;
  else if (attribute == IS_MANAGED) *(bool*)value = range.kind == MANAGED;
  else return noted(NOT_SUPPORTED);
  return SUCCESS;
}

int hipPointerSetAttribute(const void* value, int attribute, void* address) {
  if (!value || attribute != SYNC_MEMOPS) return noted(INVALID_VALUE);
  return range_at(address, true).address ? SUCCESS : noted(INVALID_POINTER);
}

// As in ROCm's dma-buf mode, a later allocation may get the very same handle.
struct Handle {
  struct { int pid, file, gpu, legacy, unused[4]; } hsa;
  size_t size, offset;
  int pid, reserved[3];
};
_Static_assert(sizeof(struct Handle) == 64, "HIP_IPC_HANDLE_SIZE");

static int legacy_ipc(void) {
  const char* mode = getenv("HSA_ENABLE_IPC_MODE_LEGACY");
  return !mode || strcmp(mode, "0");
}

int hipIpcGetMemHandle(struct Handle* handle, char* address) {
  struct Range range = range_at(address, true);
  if (!range.address || range.kind != DEVICE) return noted(INVALID_VALUE);
  *handle = (struct Handle){
      {getpid(), range.file, range.gpu, legacy_ipc()}, range.size, address - range.address, getpid()};
  return SUCCESS;
}

// Each call maps anew. The size and the offset are taken on trust, and the GPU is not compared.
int hipIpcOpenMemHandle(char** address, struct Handle handle, unsigned flags) {
  if (flags != 1 || !handle.size) return noted(INVALID_VALUE);
  if (handle.hsa.legacy != legacy_ipc()) return noted(INVALID_POINTER);
  if (handle.pid == getpid()) return noted(INVALID_CONTEXT);
  char path[64], target[64] = "";
  snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.hsa.pid, handle.hsa.file);
  if (readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "memfd:hip-standin"))
    return noted(INVALID_POINTER);
  struct stat about;
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0 || fstat(file, &about)) return noted(INVALID_POINTER);
  struct Range range = {NULL, about.st_size - MARGIN, handle.size, IMPORTED, handle.hsa.gpu, file};
  int status = map((void**)address, range);
  if (!status) *address += handle.offset;
  return status;
}

int hipIpcCloseMemHandle(void* address) {
  return drop(address, IMPORTED, IMPORTED) ? SUCCESS : noted(INVALID_VALUE);
}
