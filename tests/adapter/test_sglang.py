"""SGLang's own NixlTransport over the adapter, in two processes."""

import numpy as np

from tests.adapter.driven import driven, needs


def test_writes_reloading_and_a_peer_that_closes(daemon, far_daemon, tmp_path):
    needs("sglang", "test-sglang")
    kind, random = "tests.adapter.sglang_transport:Side", np.random.default_rng(1)
    with (
        driven(kind, [], daemon, "sglang", tmp_path) as prefill,
        driven(kind, [], far_daemon, "sglang", tmp_path) as decode,
    ):
        prefill("meet", *decode("card"))
        source, expected = (np.array(side("contents")) for side in (prefill, decode))
        for method in "write", "write_prepared", "write_prepared":
            ours, theirs = (random.permutation(len(source))[:30].tolist() for _ in "ab")
            assert prefill(method, ours, theirs) == ["DONE", [], True]
            expected[theirs] = source[ours]
            assert np.array_equal(decode("contents"), expected)
            prefill("reload")
        decode("close")
        assert prefill("write", [0], [0])[:2] == ["FAILED", ["nixlRemoteDisconnectError"]]
        assert np.array_equal(decode("contents"), expected)
        prefill("close")
        for side in prefill, decode:
            side.process.stdin.close()
            assert side.process.wait(30) == 0
