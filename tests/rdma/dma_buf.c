// Preloaded into a daemon, this lets Soft-RoCE register the stand-in's files as if they were
// dma-bufs, at the offset and iova that pyverbs passes down. It acts while PID.gpudirect exists.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access) {
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    char flag[4096];
    snprintf(flag, sizeof flag, "%s/%d.gpudirect", getenv("STANDIN_MEMORY"), getpid());
    if (faccessat(AT_FDCWD, flag, F_OK, 0)) {
        __typeof__(ibv_reg_dmabuf_mr) *real = dlsym(verbs, "ibv_reg_dmabuf_mr");
        return real(pd, offset, length, iova, fd, access);
    }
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

// From rdma-core 60 on, pyverbs' MREx comes here. Older headers lack the structure.
struct extended {
    size_t length;
    int access;
    uint64_t mask, iova;
    void *address;
    int fd;
    uint64_t offset;
};
struct ibv_mr *extended(struct ibv_pd *, struct extended *) __asm__("ibv_reg_mr_ex");
struct ibv_mr *extended(struct ibv_pd *pd, struct extended *it) {
    if ((it->mask & 15) != 13) abort();  // An iova, a descriptor and its offset, and no address.
    return ibv_reg_dmabuf_mr(pd, it->offset, it->length, it->iova, it->fd, it->access);
}
