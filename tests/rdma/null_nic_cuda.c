// Preloaded beside the null NIC, this lets it copy from and to the memory of a real NVIDIA GPU.
//
// The null NIC copies with process_vm_writev, which cannot reach a GPU. Where that fails, the sender
// reads its own GPU, and a thread of the receiver writes to the receiver's. Each such copy adds
// "read SIZE" or "wrote SIZE" to the file gpu-copies-PID in the null NIC's folder.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

// Whether a call to the driver succeeds.
#define CUDA(name, ...) (((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)
#define STREAM_NON_BLOCKING 1

static struct sockaddr_un place(const char *kind, pid_t pid) {
    struct sockaddr_un made = {AF_UNIX};
    snprintf(made.sun_path, sizeof made.sun_path, "%s/%s-%d", getenv("NULL_NIC"), kind, pid);
    return made;
}

// Like a NIC, it waits for none of the daemon's streams, so a wait that the daemon omits can show.
static int copy(int to_gpu, struct iovec gpu, void *host) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *stream;
    if (!driver || !CUDA(cuDevicePrimaryCtxRetain, &context, 0) || !CUDA(cuCtxPushCurrent_v2, context))
        return 0;
    int done = CUDA(cuStreamCreate, &stream, STREAM_NON_BLOCKING);
    if (done) {
        done = to_gpu ? CUDA(cuMemcpyHtoDAsync_v2, gpu.iov_base, host, gpu.iov_len, stream)
                      : CUDA(cuMemcpyDtoHAsync_v2, host, gpu.iov_base, gpu.iov_len, stream);
        done &= CUDA(cuStreamSynchronize, stream);
        done &= CUDA(cuStreamDestroy_v2, stream);
    }
    done &= CUDA(cuCtxPopCurrent_v2, &context);
    struct sockaddr_un name = place("gpu-copies", getpid());
    int record = open(name.sun_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dprintf(record, "%s %zu\n", !done ? "failed" : to_gpu ? "wrote" : "read", gpu.iov_len);
    close(record);
    return done;
}

// A sender names a place on the GPU and one in its own host memory, and is told whether it worked.
struct order { struct iovec gpu, host; pid_t pid; };

static void *serve(void *listener) {
    for (int sender; (sender = accept4((long)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(sender)) {
        struct order order;
        if (recv(sender, &order, sizeof order, MSG_WAITALL) != sizeof order) continue;
        struct iovec own = {malloc(order.gpu.iov_len), order.gpu.iov_len};
        char done = process_vm_readv(order.pid, &own, 1, &order.host, 1, 0) == (ssize_t)own.iov_len &&
                    copy(1, order.gpu, own.iov_base);
        free(own.iov_base);
        send(sender, &done, 1, MSG_NOSIGNAL);
    }
    return NULL;
}

__attribute__((constructor)) static void start_serving(void) {
    struct sockaddr_un own = place("gpu", getpid());
    long listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    unlink(own.sun_path);
    if (bind(listener, &own, sizeof own) || listen(listener, 64)) abort();
    sigset_t all, before;  // The daemon's signals must not go to this thread.
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, (void *)listener)) abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int ask_to_write(pid_t pid, struct order order) {
    struct sockaddr_un peer = place("gpu", pid);
    int receiver = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char done = 0;
    if (!connect(receiver, &peer, sizeof peer) && send(receiver, &order, sizeof order, MSG_NOSIGNAL) > 0)
        TEMP_FAILURE_RETRY(recv(receiver, &done, 1, 0));
    close(receiver);
    return done;
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *from, unsigned long sources,
                          const struct iovec *to, unsigned long destinations, unsigned long flags) {
    __typeof__(process_vm_writev) *real = dlsym(RTLD_NEXT, "process_vm_writev");
    ssize_t moved = real(pid, from, sources, to, destinations, flags);
    if (moved >= 0 || sources != 1 || destinations != 1) return moved;
    struct iovec host = {malloc(from->iov_len), from->iov_len};
    ssize_t size = host.iov_len;
    int done = real(getpid(), from, 1, &host, 1, 0) == size || copy(0, *from, host.iov_base);
    done = done && (real(pid, &host, 1, to, 1, 0) == size ||
                    ask_to_write(pid, (struct order){*to, host, getpid()}));
    free(host.iov_base);
    return done ? size : -1;
}
