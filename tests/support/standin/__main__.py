"""gpuferryd on the stand-in."""

from gpuferryd.__main__ import main
from tests.support import standin

standin.install()
main()
