"""A checkpoint crosses each fabric. This needs no framework, so it can run beside Soft-RoCE."""

import numpy as np

from tests.support.hardware import Memory, noise


def test_between_two_nodes(ferry, second_daemon, between, device, tmp_path):
    weight, path = noise(20 << 20, 1).reshape(5120, 4096), tmp_path / "model.safetensors"
    ferry.save_checkpoint(ferry.register({"w": weight}), path).wait()
    with second_daemon.connect() as far, ferry.open_checkpoint(path) as checkpoint:
        theirs = far.open(checkpoint.share())
        for index in np.s_[:], np.s_[:, 1024:2048]:
            into = Memory(weight[index].size, device)
            receipt = far.get(theirs[index], far.register(into.view(weight[index].shape))).wait()
            assert receipt.transport == between
            assert np.array_equal(into.read(), weight[index].ravel())
