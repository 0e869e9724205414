import os

# `make test-rocm` and `make check-rocm` choose this driver. Without it there is nothing to test.
collect_ignore_glob = [] if os.environ.get("GPUFERRY_GPU_DRIVER") == "rocm" else ["test_*.py"]
