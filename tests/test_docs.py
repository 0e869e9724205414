"""The manual's samples run, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest

from gpuferryd import configuration

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_example(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    (sample,) = samples(PAGES[0], "python")
    decode, prefill = sample.split("# prefill worker")
    before, receive = decode.split("kv.receive")
    full, empty = [np.arange(24).reshape(2, 4, 3)], [np.zeros((2, 4, 3), int)]
    first = {"kv_tensors": empty}
    exec(before, first)
    second = {**first, "kv_tensors": full, "src_ids": [3, 0], "dst_ids": [1, 2]}
    exec(f"#{prefill}", second)
    with first["ferry"], second["ferry"]:
        assert eval(f"kv.receive{receive}".strip(), first) == b"req-17"
    assert np.array_equal(empty[0][:, 1:3], full[0][:, [3, 0]])


def test_the_tenants_in_the_operations_page(tmp_path):
    (sample,) = samples(ROOT / "docs/operations.md", "toml")
    (tmp_path / "config").write_text(sample)
    assert configuration.load([f"--config={tmp_path}/config"]).tenants["serving"].weight == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", it.replace(" ", "-")) for it in headings]
