"""The examples of the gRPC page, so that tests run what readers copy."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(language):
    page = (ROOT / "docs/grpc-api.md").read_text()
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", page, re.DOTALL | re.MULTILINE))
