"""A subscriber refuses a manifest that is too large before it lists any of its spans."""

import pytest

import gpuferry
from gpuferry.v1 import weights_pb2 as pb
from gpuferry.weights._manifests import read_manifests, share_manifest


def shared(ferry, nbytes):
    box = pb.PublishedBox(names=["w"], dtype="uint8", offset=[0], shape=[nbytes])
    return share_manifest(ferry, pb.Manifest(publisher="p", boxes=[box]))


def test_a_publisher_may_have_four_tebibytes_and_no_more(ferry, other):
    assert len(read_manifests(other, shared(ferry, 4 << 40), "node")) == 1
    with pytest.raises(gpuferry.LimitExceeded, match="one publisher may have"):
        read_manifests(other, shared(ferry, (4 << 40) + 1), "node")
