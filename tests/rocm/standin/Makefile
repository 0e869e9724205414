# Lays the stand-in out as ROCm is, so that ROCM_PATH=$(ROOT) chooses it.
LIB := $(ROOT)/lib
LINK = mkdir -p $(LIB) && $(CC) -O2 -Wall -Werror -shared -fPIC -pthread -o $@ $(filter %.c,$^)

all: $(LIB)/libamdhip64.so $(LIB)/libhiprtc.so

$(LIB)/libhsa-runtime64.so: hsa.c standin.h
	$(LINK)

$(LIB)/libamdhip64.so: $(wildcard hip_*.c) standin.h $(LIB)/libhsa-runtime64.so
	$(LINK) -L$(LIB) -lhsa-runtime64 -Wl,-rpath,'$$ORIGIN' -ldl

$(LIB)/libhiprtc.so: hiprtc.c standin.h
	$(LINK) -DKERNEL_HEADER='"$(CURDIR)/kernel.h"'
