// libhiprtc: compiles a kernel for the CPU, with g++ and kernel.h.

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

enum { INVALID_INPUT = 3, INVALID_OPTION = 5, COMPILATION = 6 };

struct Program {
  char *source, *log, *code;
  size_t log_size;
  struct CodeObject header;
};

int hiprtcCreateProgram(struct Program** program, const char* source, const char* name,
                        int headers, const char** texts, const char** names) {
  if (!source || headers) return INVALID_INPUT;
  *program = calloc(1, sizeof **program);
  (*program)->source = strdup(source);
  return SUCCESS;
}

// Reads a file whole, and removes it.
static char* take(const char* folder, const char* name, size_t* size) {
  char path[64];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "r");
  if (!file) return NULL;
  fseek(file, 0, SEEK_END);
  char* content = malloc(*size = ftell(file));
  rewind(file);
  *size = fread(content, 1, *size, file);
  fclose(file);
  unlink(path);
  return content;
}

int hiprtcCompileProgram(struct Program* program, int count, const char** options) {
  for (int i = 0; i < count; ++i)
    if (sscanf(options[i], "--offload-arch=%63s", program->header.architecture) != 1 &&
        strcmp(options[i], "-O3"))
      return INVALID_OPTION;
  char folder[] = "/tmp/hiprtc-XXXXXX", *command;
  if (!mkdtemp(folder) ||
      asprintf(&command,
               "g++ -x c++ -O2 -shared -fPIC -Wl,-Bsymbolic -fsanitize=kernel-address "
               "--param asan-instrumentation-with-call-threshold=0 -include '%s' "
               "-o %s/code - 2>%s/log",
               KERNEL_HEADER, folder, folder) < 0)
    abort();
  FILE* compiler = popen(command, "w");
  fputs(program->source, compiler);
  pclose(compiler);
  program->log = take(folder, "log", &program->log_size);
  program->code = take(folder, "code", &program->header.size);
  rmdir(folder);
  free(command);
  return program->code ? SUCCESS : COMPILATION;
}

int hiprtcGetProgramLogSize(struct Program* program, size_t* size) {
  return *size = program->log_size, SUCCESS;
}

int hiprtcGetProgramLog(struct Program* program, char* log) {
  return memcpy(log, program->log, program->log_size), SUCCESS;
}

int hiprtcGetCodeSize(struct Program* program, size_t* size) {
  return *size = sizeof program->header + program->header.size, SUCCESS;
}

int hiprtcGetCode(struct Program* program, char* code) {
  code = mempcpy(code, &program->header, sizeof program->header);
  return memcpy(code, program->code, program->header.size), SUCCESS;
}

int hiprtcDestroyProgram(struct Program** program) {
  free((*program)->source), free((*program)->log), free((*program)->code), free(*program);
  return SUCCESS;
}
