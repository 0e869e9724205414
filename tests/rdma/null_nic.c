// Preloaded in place of libibverbs: NICs that are infinitely fast. What is left is the CPU time of
// the daemon and of pyverbs, and of the little that a provider does for each request.
//
// As with a real NIC, completions appear in memory, and only one that is awaited wakes its process.
//
//   NULL_NIC         a folder, in which the processes find each other's queues
//   NULL_NIC_COUNT   how many devices there are, from null0 on. By default one
//   NULL_NIC_COPIES  if set, writes do move their bytes. Otherwise no byte moves
//   NULL_NIC_TRACE   if set, a file that gets a line for each request that is posted
#define _GNU_SOURCE
#include <endian.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))
#define MOST_DEVICES 8
#define COMPLETIONS 64

// A completion queue, and the state of its one queue pair. The peer maps it too.
struct shared {
    atomic_int armed, open, writing, receives, produced;
    pid_t pid;
    struct { uint32_t status, immediate, requests; } completions[COMPLETIONS];
};
struct end { struct shared *shared; int fifo; };
struct channel { struct ibv_comp_channel base; uint32_t number; struct end own; };
struct queue { struct ibv_cq base; struct shared *shared; int consumed; unsigned retired; };
// The size and the byte order of mlx5's.
struct entry { uint32_t control[4]; uint64_t remote; uint32_t rkey, unused, length, lkey; uint64_t local, padding[2]; };
struct pair { struct ibv_qp base; struct end peer; unsigned posted, depth, mask; struct entry *entries; };

static int copies, trace;

static const char *path(const char *kind, uint32_t number) {
    static __thread char made[4096];
    snprintf(made, sizeof made, "%s/%s-%u", getenv("NULL_NIC"), kind, number);
    return made;
}

static struct end open_end(uint32_t number) {
    int fifo = open(path("infinibandevent", number), O_RDWR | O_CLOEXEC);
    int file = open(path("queue", number), O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(struct shared))) abort();
    void *shared = mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return (struct end){shared, fifo};
}

static void close_end(struct end *end) {
    munmap(end->shared, sizeof *end->shared);
    close(end->fifo);
}

static struct end *own_end(struct ibv_qp *qp) { return &((struct channel *)qp->send_cq->channel)->own; }

static void complete(struct end *end, uint32_t status, uint32_t immediate, uint32_t requests) {
    struct shared *shared = end->shared;
    __auto_type completion = &shared->completions[shared->produced % COMPLETIONS];
    completion->status = status, completion->immediate = immediate, completion->requests = requests;
    shared->produced++;
    if (atomic_exchange(&shared->armed, 0) && write(end->fifo, "", 1) < 0) abort();
}

static int deliver(struct pair *pair, struct ibv_send_wr *wr) {
    struct shared *peer = pair->peer.shared;
    if (copies && wr->num_sge) {
        struct iovec from = {(void *)wr->sg_list->addr, wr->sg_list->length};
        struct iovec to = {(void *)wr->wr.rdma.remote_addr, from.iov_len};
        if (process_vm_writev(peer->pid, &from, 1, &to, 1, 0) != (ssize_t)from.iov_len)
            return IBV_WC_REM_ACCESS_ERR;
    }
    if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
        if (atomic_fetch_sub(&peer->receives, 1) < 1) return IBV_WC_RNR_RETRY_EXC_ERR;
        complete(&pair->peer, IBV_WC_SUCCESS, wr->imm_data, 0);
    }
    return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct pair *pair = (struct pair *)qp;
    struct shared *peer = pair->peer.shared;
    static const struct ibv_sge nothing;
    if (qp->state != IBV_QPS_RTS) return qp->state == IBV_QPS_ERR ? 0 : EINVAL;
    peer->writing = 1;
    int status = peer->open ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR;
    for (; wr && !status; wr = wr->next) {
        const struct ibv_sge *local = wr->num_sge ? wr->sg_list : &nothing;
        if (pair->posted - ((struct queue *)qp->send_cq)->retired >= pair->depth) break;
        pair->entries[pair->posted & pair->mask] = (struct entry){
            {htobe32(pair->posted << 8 | wr->opcode), htobe32(qp->qp_num << 8), wr->send_flags, wr->imm_data},
            htobe64(wr->wr.rdma.remote_addr), htobe32(wr->wr.rdma.rkey), 0,
            htobe32(local->length), htobe32(local->lkey), htobe64(local->addr)};
        pair->posted++;
        if (trace)
            dprintf(trace, "%s %d %u %lu %lu\n", qp->context->device->name, wr->opcode, local->length,
                    local->addr, wr->wr.rdma.remote_addr);
        status = deliver(pair, wr);
        if (!status && wr->send_flags & IBV_SEND_SIGNALED) complete(own_end(qp), 0, 0, pair->posted);
    }
    peer->writing = 0;
    if (status) {
        qp->state = IBV_QPS_ERR;
        complete(own_end(qp), status, 0, pair->posted);
    }
    *bad = wr;
    return wr && !status ? ENOMEM : 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc) {
    struct queue *queue = (struct queue *)cq;
    if (queue->consumed == queue->shared->produced) return 0;
    __auto_type completion = &queue->shared->completions[queue->consumed++ % COMPLETIONS];
    *wc = (struct ibv_wc){.status = completion->status, .imm_data = completion->immediate};
    queue->retired = completion->requests;
    return 1;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    own_end(qp)->shared->receives++;
    return 0;
}

static int notify(struct ibv_cq *cq, int solicited) {
    ((struct queue *)cq)->shared->armed = 1;
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device devices[MOST_DEVICES], *list[MOST_DEVICES + 1];
    *count = atoi(getenv("NULL_NIC_COUNT") ?: "1");
    if (*count > MOST_DEVICES) abort();
    for (int n = 0; n < *count; n++) {
        list[n] = &devices[n];
        devices[n].transport_type = IBV_TRANSPORT_IB;
        sprintf(devices[n].name, "null%d", n);
    }
    if ((copies = !!getenv("NULL_NIC_COPIES"))) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (!trace && getenv("NULL_NIC_TRACE"))
        trace = open(getenv("NULL_NIC_TRACE"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = NEW(ibv_context);
    *context = (struct ibv_context){
        .device = device, .cmd_fd = 2, .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 1};
    context->ops = (struct ibv_context_ops){
        .post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq, .req_notify_cq = notify};
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *out) {
    *out = (struct ibv_device_attr){
        .max_mr_size = -1, .max_qp_wr = 1 << 15, .max_cqe = 1 << 20, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
    struct ibv_port_attr *out = (struct ibv_port_attr *)old;
    out->state = IBV_PORT_ACTIVE, out->active_mtu = IBV_MTU_4096;
    out->max_msg_sz = 1 << 30, out->gid_tbl_len = 1;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t most, uint32_t flags, size_t size) {
    *entries = (struct ibv_gid_entry){.port_num = 1};
    return 1;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct channel *channel = NEW(channel);
    do
        if (getrandom(&channel->number, 3, 0) < 0) return NULL;
    while (mkfifo(path("infinibandevent", channel->number), 0600));
    channel->own = open_end(channel->number);
    channel->own.shared->pid = getpid();
    channel->base.fd = channel->own.fifo;
    return &channel->base;
}

static struct ibv_cq *woken[1 << 16];

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own,
                             struct ibv_comp_channel *channel, int vector) {
    struct queue *queue = NEW(queue);
    queue->base.context = context, queue->base.channel = channel;
    queue->shared = ((struct channel *)channel)->own.shared;
    return woken[channel->fd] = &queue->base;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own) {
    char event;
    *cq = woken[channel->fd];
    return read(channel->fd, &event, 1) == 1 ? 0 : -1;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    struct pair *pair = NEW(pair);
    struct ibv_qp *qp = &pair->base;
    qp->context = pd->context, qp->send_cq = wanted->send_cq, qp->qp_type = wanted->qp_type;
    qp->qp_num = ((struct channel *)wanted->send_cq->channel)->number;
    for (pair->depth = wanted->cap.max_send_wr; pair->mask + 1 < pair->depth;) pair->mask += pair->mask + 1;
    pair->entries = calloc(pair->mask + 1, sizeof(struct entry));
    return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int mask) {
    struct shared *own = own_end(qp)->shared;
    if (mask & IBV_QP_DEST_QPN) ((struct pair *)qp)->peer = open_end(to->dest_qp_num);
    qp->state = to->qp_state;
    own->open = qp->state != IBV_QPS_RESET;
    // No write lands after a reset. The wait is bounded, since the writer may have been killed.
    for (int tries = 0; !own->open && own->writing && tries < 2000; tries++) usleep(1000);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    struct pair *pair = (struct pair *)qp;
    if (pair->peer.shared) close_end(&pair->peer);
    free(pair->entries);
    return 0;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close_end(&((struct channel *)channel)->own);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = NEW(ibv_pd);
    pd->context = context;
    return pd;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t size, uint64_t iova,
                                unsigned access) {
    struct ibv_mr *region = NEW(ibv_mr);
    region->lkey = region->rkey = 1 << 20 | rand() >> 12;
    return region;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t size, int access) {
    return ibv_reg_mr_iova2(pd, address, size, (uintptr_t)address, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t iova,
                                 int fd, int access) {
    errno = EOPNOTSUPP;  // Bytes are copied by their addresses, which a dma-buf does not have.
    return copies ? NULL : ibv_reg_mr_iova2(pd, NULL, size, iova, access);
}

void ibv_free_device_list(struct ibv_device **list) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
__be64 ibv_get_device_guid(struct ibv_device *device) { return 0; }
int ibv_get_device_index(struct ibv_device *device) { return 0; }
int ibv_close_device(struct ibv_context *context) { return close(context->async_fd); }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
int ibv_dereg_mr(struct ibv_mr *region) { return 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }
