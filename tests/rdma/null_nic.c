// Preloaded in place of libibverbs: a NIC that is infinitely fast and moves no byte. What is left
// is the CPU time of the daemon and of pyverbs. Completions travel through a FIFO per queue pair.
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))

struct channel { struct ibv_comp_channel base; uint32_t number; };
struct entry { struct ibv_sge local; uint64_t remote; uint32_t key, opcode; };
struct pair { struct ibv_qp base; int peer; unsigned head; struct entry queue[2048]; };

static const char *fifo(uint32_t number) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/infinibandevent-%u", getenv("NULL_NIC"), number);
    return path;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct pair *pair = (struct pair *)qp;
    for (; wr; wr = wr->next) {
        pair->queue[pair->head++ % 2048] =
            (struct entry){*wr->sg_list, wr->wr.rdma.remote_addr, wr->wr.rdma.rkey, wr->opcode};
        if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && write(pair->peer, &wr->imm_data, 4) < 0)
            return EIO;
        if (wr->send_flags & IBV_SEND_SIGNALED && write(qp->send_cq->channel->fd, "sent", 4) < 0)
            return EIO;
    }
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc) {
    memset(wc, 0, sizeof *wc);
    return read(cq->channel->fd, &wc->imm_data, 4) == 4;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return 0; }
static int notify(struct ibv_cq *cq, int solicited) { return 0; }
static struct ibv_cq *woken[1 << 16];

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device device = {.name = "null", .transport_type = IBV_TRANSPORT_IB};
    static struct ibv_device *list[] = {&device, NULL};
    *count = 1;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = NEW(ibv_context);
    *context = (struct ibv_context){.device = device, .cmd_fd = 2, .num_comp_vectors = 1};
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
    while (mkfifo(fifo(channel->number), 0600));
    channel->base.fd = open(fifo(channel->number), O_RDWR);
    return &channel->base;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own,
                             struct ibv_comp_channel *channel, int vector) {
    struct ibv_cq *cq = woken[channel->fd] = NEW(ibv_cq);
    cq->context = context, cq->channel = channel;
    return cq;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own) {
    *cq = woken[channel->fd];
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    struct ibv_qp *qp = &NEW(pair)->base;
    qp->context = pd->context, qp->send_cq = wanted->send_cq, qp->qp_type = wanted->qp_type;
    qp->qp_num = ((struct channel *)wanted->send_cq->channel)->number;
    return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int mask) {
    if (mask & IBV_QP_DEST_QPN) ((struct pair *)qp)->peer = open(fifo(to->dest_qp_num), O_RDWR);
    qp->state = to->qp_state;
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

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t iova,
                                 int fd, int access) {
    return ibv_reg_mr_iova2(pd, NULL, size, iova, access);
}

void ibv_free_device_list(struct ibv_device **list) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
__be64 ibv_get_device_guid(struct ibv_device *device) { return 0; }
int ibv_get_device_index(struct ibv_device *device) { return 0; }
int ibv_close_device(struct ibv_context *context) { return 0; }
int ibv_dereg_mr(struct ibv_mr *region) { return 0; }
int ibv_destroy_qp(struct ibv_qp *qp) { return 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }
