// libhsa-runtime64: what is really mapped, and dma-buf export.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { INVALID_ARGUMENT = 0x1001, INVALID_ALLOCATION = 0x1003, INVALID_AGENT = 0x1004 };
enum { FIRST_AGENT = 0x5000 };

pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;
struct Range* ranges;

struct Range range_at(const void* address, bool believe_claims) {
  struct Range found = {0};
  pthread_mutex_lock(&memory_lock);
  for (struct Range* range = ranges; range; range = range->next) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)range->address;
    bool inside = (char*)address >= range->address &&
                  offset < (believe_claims ? range->claimed : range->size);
    if (inside && range->address > found.address) found = *range;
  }
  pthread_mutex_unlock(&memory_lock);
  return found;
}

struct PointerInfo {
  uint32_t size;
  int type;
  void *agent_base, *host_base;
  size_t bytes;
  void* user_data;
  uint64_t agent;
  uint32_t global_flags;
};

int hsa_amd_pointer_info(const void* address, struct PointerInfo* out, void* allocate,
                         uint32_t* agents, void** accessible) {
  static const int types[] = {[DEVICE] = 1, [MANAGED] = 1, [POOLED] = 1, [PINNED] = 2, [IMPORTED] = 4};
  if (!address || !out || !out->size) return INVALID_ARGUMENT;
  struct PointerInfo info = {out->size < sizeof info ? out->size : sizeof info};
  struct Range range = range_at(address, false);
  if (range.address) {
    info.type = types[range.kind];
    info.agent_base = info.host_base = range.address;
    info.bytes = range.claimed;  // It too repeats a claim, but only where something is mapped.
    info.agent = FIRST_AGENT + range.gpu;
  }
  memcpy(out, &info, info.size);
  return SUCCESS;
}

int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t* value) {
  if (agent - FIRST_AGENT >= GPUS) return INVALID_AGENT;
  if (attribute == 0xA006) *value = (0xC1 + agent - FIRST_AGENT) << 8 | 2 << 3;
  else if (attribute == 0xA00F) *value = 1;
  else return INVALID_ARGUMENT;
  return SUCCESS;
}

int hsa_system_get_info(int attribute, bool* value) {
  if (attribute != 0x204) return INVALID_ARGUMENT;
  *value = !getenv("HSA_STANDIN_NO_DMA_BUF");
  return SUCCESS;
}

int hsa_amd_portable_export_dmabuf(const char* address, size_t size, int* file, uint64_t* offset) {
  if (!address || !file || !offset) return INVALID_ARGUMENT;
  struct Range range = range_at(address, false);
  if (!range.address || size > range.size - (address - range.address)) return INVALID_ALLOCATION;
  if (range.kind == IMPORTED) abort();
  if (range.kind != DEVICE) return INVALID_AGENT;
  *file = fcntl(range.file, F_DUPFD_CLOEXEC, 0);
  *offset = MARGIN + (address - range.address);
  return SUCCESS;
}

int hsa_status_string(int status, const char** text) {
  if (status == INVALID_ARGUMENT) *text = "HSA_STATUS_ERROR_INVALID_ARGUMENT";
  else if (status == INVALID_ALLOCATION) *text = "HSA_STATUS_ERROR_INVALID_ALLOCATION";
  else if (status == INVALID_AGENT) *text = "HSA_STATUS_ERROR_INVALID_AGENT";
  else return INVALID_ARGUMENT;
  return SUCCESS;
}
