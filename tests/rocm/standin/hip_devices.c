// libamdhip64: devices and errors.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

#define NEED_GPU(gpu) if ((gpu) < 0 || (gpu) >= GPUS) return noted(INVALID_DEVICE)

__thread int current_gpu;
static __thread int last_error;
bool peer_enabled[GPUS][GPUS];

int noted(int status) { return last_error = status; }

int hipGetLastError(void) {
  int status = last_error;
  last_error = SUCCESS;
  return status;
}

const char* hipGetErrorString(int status) { return status ? "the stand-in refuses" : "no error"; }

const char* architecture(int gpu) { return gpu < 2 ? "gfx942:sramecc+:xnack-" : "gfx1100"; }

int hipInit(unsigned flags) {
  if (getenv("HIP_STANDIN_NO_DEVICE")) return noted(NO_DEVICE);
  return flags ? noted(INVALID_VALUE) : SUCCESS;
}

int hipGetDeviceCount(int* count) { return *count = GPUS, SUCCESS; }

int hipGetDevice(int* gpu) { return *gpu = current_gpu, SUCCESS; }

int hipSetDevice(int gpu) {
  NEED_GPU(gpu);
  current_gpu = gpu;
  return SUCCESS;
}

static unsigned device_flags[GPUS];

int hipSetDeviceFlags(unsigned flags) { return device_flags[current_gpu] = flags, SUCCESS; }

int hipGetDeviceFlags(unsigned* flags) { return *flags = device_flags[current_gpu], SUCCESS; }

int hipDeviceGetName(char* name, int size, int gpu) {
  NEED_GPU(gpu);
  snprintf(name, size, "HIP stand-in");
  return SUCCESS;
}

int hipDeviceGetPCIBusId(char* id, int size, int gpu) {
  NEED_GPU(gpu);
  snprintf(id, size, "0001:%02x:02.0", 0xC1 + gpu);
  return SUCCESS;
}

int hipDeviceGetUuid(char uuid[16], int gpu) {
  static const char uuids[GPUS][16] = {"57a4d1400000c0a0", "57a4d1400000c0a1", "XX"};
  NEED_GPU(gpu);
  memcpy(uuid, uuids[gpu], 16);
  return SUCCESS;
}

int hipDeviceGetAttribute(int* value, int attribute, int gpu) {
  enum { HOST_POINTER_FOR_REGISTERED_MEMORY = 4, MULTIPROCESSORS = 63 };
  NEED_GPU(gpu);
  if (attribute == HOST_POINTER_FOR_REGISTERED_MEMORY) *value = gpu == 0;
  else if (attribute == MULTIPROCESSORS) *value = 4;
  else return noted(INVALID_VALUE);
  return SUCCESS;
}

int hipGetDevicePropertiesR0600(char* properties, int gpu) {
  enum { SIZE = 1472, ARCHITECTURE_AT = 1160 };
  NEED_GPU(gpu);
  memset(properties, 0, SIZE);
  strcpy(properties + ARCHITECTURE_AT, architecture(gpu));
  return SUCCESS;
}

int hipDeviceCanAccessPeer(int* can, int gpu, int peer) {
  NEED_GPU(gpu);
  NEED_GPU(peer);
  *can = gpu + peer == 1;
  return SUCCESS;
}

int hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  NEED_GPU(peer);
  if (flags) return noted(INVALID_VALUE);
  if (current_gpu + peer != 1) return noted(INVALID_DEVICE);
  if (peer_enabled[current_gpu][peer]) return noted(PEER_ALREADY_ENABLED);
  peer_enabled[current_gpu][peer] = true;
  return SUCCESS;
}
