"""gpuferryd on the tests' GPU, which reads its NICs' NUMA nodes from the null NIC's folder."""

import os
from pathlib import Path

from gpuferryd.__main__ import main
from gpuferryd.transports.staging import numa
from tests.support import standin

standin.install()
numa.NICS = Path(os.environ["NULL_NIC"], "sysfs")
main()
