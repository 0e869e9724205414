"""What goes to libibverbs through ctypes, as a C compiler reads it with verbs.h."""

import ctypes
import subprocess

import pytest

from gpuferryd.transports.rdma import events, libibverbs, verbs
from tests.rdma.null_nodes import null_nic_only

pytestmark = null_nic_only  # Building that takes the same compiler and header.

SOURCE = """
#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>
static struct ibv_ah made;
int acknowledged;
int kinds[] = {IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR,
               IBV_EVENT_LID_CHANGE, IBV_EVENT_PKEY_CHANGE, IBV_EVENT_GID_CHANGE};
int access_flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 key) {
    return port == 2 && be16toh(key) == 0x8001 ? 5 : -1;
}
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    *event = (struct ibv_async_event){.element.port_num = 2, .event_type = IBV_EVENT_PORT_ERR};
    return 0;
}
void ibv_ack_async_event(struct ibv_async_event *event) { acknowledged = event->event_type; }
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *to) {
    errno = EHOSTUNREACH;
    int right = to->is_global && to->port_num == 2 && to->grh.sgid_index == 3;
    return right && to->grh.hop_limit == 255 && to->grh.dgid.raw[15] == 9 ? &made : NULL;
}
int ibv_destroy_ah(struct ibv_ah *handle) { return 0; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("verbs") / "verbs.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", path, "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return ctypes.CDLL(path, use_errno=True)


@pytest.fixture
def domain(library, monkeypatch):
    def function(name):
        found = getattr(library, name)
        found.restype, *found.argtypes = libibverbs._FUNCTIONS[name]
        return found

    monkeypatch.setattr(libibverbs, "_function", function)
    domain = object.__new__(libibverbs.Domain)
    domain._context = domain._domain = 0
    return domain


def test_the_constants_are_the_headers(library):
    names = "CQ_ERR DEVICE_FATAL PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE GID_CHANGE"
    kinds = [getattr(events, f"_{name}") for name in names.split()]
    assert list((ctypes.c_int * len(kinds)).in_dll(library, "kinds")) == kinds
    flags = verbs.LOCAL_WRITE | verbs.REMOTE_WRITE | verbs.RELAXED_ORDERING
    assert ctypes.c_int.in_dll(library, "access_flags").value == flags


def test_a_partition_key_goes_in_network_order(domain):
    assert (domain.pkey_index(2, 0x8001), domain.pkey_index(2, 0x0180)) == (5, None)


def test_an_event_is_acknowledged(domain, library):
    assert domain.next_event() == (10, 2)
    assert ctypes.c_int.in_dll(library, "acknowledged").value == 10


def test_an_address_is_whole_and_a_failure_has_its_errno(domain):
    domain.resolve(2, 3, bytes(15) + b"\x09")
    with pytest.raises(OSError, match="cannot find the peer: No route to host"):
        domain.resolve(2, 3, bytes(16))
