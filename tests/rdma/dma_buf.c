// Preloaded into a daemon, this lets Soft-RoCE register the stand-in's files as if they were
// dma-bufs, at the offset and iova that pyverbs passes down. It acts while PID.gpudirect exists.
// Each call adds its length and its hint to that file, and waits while PID.stuck exists.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static __thread int hint = -1;

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access) {
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    char flag[4096], stuck[4096];
    snprintf(flag, sizeof flag, "%s/%d.gpudirect", getenv("STANDIN_MEMORY"), getpid());
    if (faccessat(AT_FDCWD, flag, F_OK, 0)) {
        __typeof__(ibv_reg_dmabuf_mr) *real = dlsym(verbs, "ibv_reg_dmabuf_mr");
        return real(pd, offset, length, iova, fd, access);
    }
    int record = open(flag, O_WRONLY | O_APPEND);
    dprintf(record, "%zu %d\n", length, hint);
    close(record);
    snprintf(stuck, sizeof stuck, "%s/%d.stuck", getenv("STANDIN_MEMORY"), getpid());
    while (!faccessat(AT_FDCWD, stuck, F_OK, 0)) usleep(10000);
    if ((offset ^ iova) % 4096 || offset + length > (uint64_t)lseek(fd, 0, SEEK_END)) {
        errno = EINVAL;
        return NULL;
    }
    char *file = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    __typeof__(ibv_reg_mr_iova2) *by_pointer = dlsym(verbs, "ibv_reg_mr_iova2");
    struct ibv_mr *region = by_pointer(pd, file + offset, length, iova, access);
    munmap(file, offset + length);  // The region keeps its pages.
    return region;
}

// What rdma-core 60 adds, and older headers lack. This NIC knows only processing hint 2.
struct handle { uint32_t mask, cpu; uint8_t hint, memory; };
void *handle(struct ibv_context *, struct handle *) __asm__("ibv_alloc_dmah");
void *handle(struct ibv_context *context, struct handle *wanted) {
    static int two = 2;
    errno = EOPNOTSUPP;
    return wanted->mask == 2 && wanted->hint == 2 ? &two : NULL;
}

struct extended {
    size_t length;
    int access;
    uint64_t mask, iova;
    void *address;
    int fd;
    uint64_t offset;
    int *handle;
};
struct ibv_mr *extended(struct ibv_pd *, struct extended *) __asm__("ibv_reg_mr_ex");
struct ibv_mr *extended(struct ibv_pd *pd, struct extended *it) {
    if (it->mask != 29) abort();  // An iova, a descriptor, its offset and a handle, and no address.
    hint = *it->handle;
    struct ibv_mr *made = ibv_reg_dmabuf_mr(pd, it->offset, it->length, it->iova, it->fd, it->access);
    hint = -1;
    return made;
}
