PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv-tools/bin
GUEST := GUEST_MEM=3072 GUEST_TIMEOUT=2400 tests/rdma/guest/run-in-guest env TMPDIR=/dev/shm
GUEST_PYTEST := $(GUEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -q -p pytest_timeout --timeout 600
BETWEEN_NODES := tests/leases/test_reach.py::test_one_that_moves_in_windows \
	tests/transfers/test_conformance.py tests/rdma/test_gpudirect.py tests/checkpoints/test_fabrics.py \
	tests/python_client/test_served.py::test_mixed_with_other_parts_in_one_region
ACROSS := (two or directly)
ROCM_PYTEST := GPUFERRY_GPU_DRIVER=rocm $(BIN)/pytest -q tests/rocm tests/transfers/test_conformance.py
PARALLEL_PYTEST := $(BIN)/pytest -q -n auto --dist worksteal
RELEASE := 28aacab
ENGINE ?= podman
BASE ?= debian:trixie-slim
# Podman's own format has no health check.
IMAGE_FLAGS ?= $(if $(filter podman,$(ENGINE)),--format docker)

.PHONY: compiled test-slow soak check-kernel fuzz record-surface
.PHONY: guest-conformance guest-faults test-nixl test-monitoring image test-image test-deploy test-clients
.PHONY: test-null-nic test-vllm test-sglang test-ray test-containers test-releases
.PHONY: demo test test-rdma check-rdma test-rocm check-rocm bench bench-sweep bench-no-gpu bench-rdma lint generate wheel-check

demo: .venv/has-base
	$(BIN)/gpuferry demo

bench: .venv/has-base
	$(BIN)/gpuferry bench

# On a GPU, with PyTorch for CUDA, NIXL and Mooncake installed. `make generate` then draws it.
bench-sweep: .venv/has-base
	$(BIN)/python benchmarks/sweep.py --json docs/sweep/one-node.json
	$(BIN)/python benchmarks/sweep.py --tcp --json docs/sweep/tcp.json

bench-no-gpu: .venv/has-base
	$(BIN)/python benchmarks/no_gpu.py

test: compiled
	$(PARALLEL_PYTEST) -m 'not slow'

test-slow: compiled
	$(PARALLEL_PYTEST) -m slow

# Tests start hundreds of daemons. Where Python may not cache bytecode, each would compile it anew.
compiled: .venv/has-test
	$(BIN)/python -m compileall -q clients/python service tests

# Needs root, to make namespaces.
test-containers: .venv/has-test
	MUST_RUN=1 $(BIN)/pytest -q tests/transfers/test_liveness.py -k containers
	MUST_RUN=1 $(BIN)/pytest -q tests/operations/test_default_run_dir.py

# Each mix of today's client and daemons with the last release's.
test-releases: .venv/has-test build/release-$(RELEASE)
	RELEASE_PATH=$(CURDIR)/build/release-$(RELEASE) $(BIN)/pytest -q tests/release/test_releases.py \
		tests/adapter/test_released_agents.py

build/release-%: | .venv/has-base
	set -e; source=$$(mktemp -d); trap 'rm -r "$$source"' EXIT; \
	git archive $* | tar -x -C "$$source"; \
	$(BIN)/pip install --quiet --no-deps --target $@ "$$source"

# Needs Node.js, grpcurl and jq.
test-clients: .venv/has-test .venv-tools/ready
	command -v grpcurl && command -v jq
	cd clients/node && npm ci
	$(BIN)/pytest -q tests/clients

# Needs helm, docker-compose, promtool and systemd-analyze.
test-deploy: .venv/has-schemas
	NO_SKIPS=1 $(BIN)/pytest -q tests/deploy --ignore tests/deploy/test_image.py \
		--ignore tests/deploy/cluster

image:
	$(ENGINE) build $(IMAGE_FLAGS) --build-arg BASE=$(BASE) --tag gpuferry .

# Needs helm, and podman as root.
test-image: .venv/has-schemas image build/null_nic.so
	NO_SKIPS=1 TEST_IMAGE=localhost/gpuferry $(BIN)/pytest -q tests/deploy/test_image.py

# Needs root, podman, containerd, etcd, helm, and Kubernetes 1.34's servers, kubelet and kubectl.
.PHONY: test-cluster
test-cluster: .venv/has-schemas image
	set -e; files=$$(mktemp -d); trap 'rm -r "$$files"' EXIT; \
	git archive $(RELEASE) deploy | tar -x -C "$$files"; \
	podman build --quiet --format docker --tag pause tests/deploy/cluster/pause; \
	podman save --quiet --multi-image-archive --output "$$files/images" localhost/gpuferry localhost/pause; \
	NO_SKIPS=1 TEST_IMAGE=localhost/gpuferry TEST_IMAGES="$$files/images" \
		RELEASE_CHART="$$files/deploy/helm/gpuferry" \
		tests/deploy/cluster/confined $(BIN)/pytest -q -p no:cacheprovider tests/deploy/cluster

# In a virtual machine with Soft-RoCE. `.ci/run` lists the Debian packages that it needs.
test-rdma: .venv/has-pyverbs build/dma_buf.so build/release-$(RELEASE) test-null-nic
	tests/rdma/guest/build-guest
	$(MAKE) --jobs 2 --output-sync guest-faults guest-conformance guest-released

guest-conformance:
	$(GUEST_PYTEST) --rdma rxe0,rxe2/rxe1,rxe3 $(BETWEEN_NODES) \
		-k '$(ACROSS) and not cuda:1 and not cuda:2'

guest-faults:
	$(GUEST_PYTEST) tests/rdma/test_first_windows.py tests/rdma/test_ladder.py tests/rdma/test_rails.py \
		tests/rdma/test_nic_events.py tests/rdma/test_gpu_rails.py tests/rdma/test_check_fabric.py

guest-released:
	RELEASE_PATH=$(CURDIR)/build/release-$(RELEASE) GUEST_ENV=RELEASE_PATH \
		$(GUEST_PYTEST) tests/rdma/test_released_peer.py

# With real pyverbs, on a stand-in for libibverbs. It needs no virtual machine.
test-null-nic: .venv/has-pyverbs build/null_nic.so build/null_nic_cuda.so
	MUST_RUN=1 $(BIN)/pytest -q tests/rdma/test_windows.py tests/rdma/test_standing_grants.py \
		tests/rdma/test_buffers.py tests/rdma/test_resets.py tests/rdma/test_libibverbs.py \
		tests/rdma/test_first_windows.py tests/rdma/test_gathered_bytes.py

# On real NICs and GPUs: make check-rdma RDMA=mlx5_0/mlx5_1
check-rdma: .venv/has-pyverbs
	$(BIN)/pytest -q -rP --rdma $(RDMA) $(BETWEEN_NODES) -k '$(ACROSS)'

# Through the real bindings, on a C stand-in for AMD's libraries. Needs g++.
test-rocm: .venv/has-test .venv/has-rocm
	$(MAKE) --directory tests/rocm/standin ROOT=$(CURDIR)/build/rocm
	ROCM_PATH=$(CURDIR)/build/rocm $(ROCM_PYTEST) tests/transfers/test_layouts.py \
		-k 'not grpc and not cpu-to-cpu and not to-private'

# Beside NIXL itself.
test-nixl: .venv/has-test build/nixl
	MUST_RUN=1 $(BIN)/pytest -q tests/adapter/test_differential*.py

# The real engines, with no GPU.
test-vllm test-sglang test-ray: test-%: .venv/has-test build/%/ready
	MUST_RUN=1 $(BIN)/pytest -q tests/adapter/test_$**.py

build/%/ready: tests/adapter/%.txt | .venv/has-base
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

build/nixl: | .venv/has-base
	$(BIN)/pip install --quiet --no-deps --target $@ nixl==1.5.2 nixl-cu12==1.5.2

soak: .venv/has-test build/release-$(RELEASE)
	SOAK_SECONDS=$${SOAK_SECONDS:-600} $(BIN)/pytest -q -s tests/transfers/test_model.py tests/restarts/test_traffic.py -k soak
	SOAK_SECONDS=$${SOAK_SECONDS:-600} RELEASE_PATH=$(CURDIR)/build/release-$(RELEASE) $(BIN)/pytest -q -s tests/soak

# On an NVIDIA GPU, with the CUDA toolkit.
check-kernel: .venv/has-test
	compute-sanitizer --error-exitcode 1 $(BIN)/python -m tests.support.kernel

fuzz: .venv/has-fuzz
	targets=$$($(BIN)/python -m tests.fuzz) && for target in $$targets; do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=60 || exit; \
	done

# Needs Prometheus and promtool.
test-monitoring: .venv/has-pyverbs build/null_nic.so
	MUST_RUN=1 $(BIN)/pytest -q tests/operations/test_monitoring.py

# On real AMD GPUs.
check-rocm: .venv/has-test .venv/has-rocm
	$(ROCM_PYTEST)

bench-rdma: .venv/has-pyverbs build/null_nic.so
	$(BIN)/python benchmarks/rdma_cpu.py
	$(GUEST) $(BIN)/python benchmarks/rdma.py rxe0 rxe1 --shrink 16

# Needs Node.js too, for buf.
lint: .venv/has-lint .venv-tools/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @bufbuild/buf@1.76.0 lint protos
	npx --yes @bufbuild/buf@1.76.0 breaking protos --against protos/released.binpb
	$(TOOLS)/python tools/generate.py --check
	$(BIN)/python tools/settings_page.py | diff docs/settings.md -

generate: .venv/has-base .venv-tools/ready
	$(TOOLS)/python tools/generate.py
	$(TOOLS)/python tools/chart.py
	$(BIN)/python tools/settings_page.py > docs/settings.md

# Whatever this records must keep working in every later release.
record-surface: .venv/has-test
	$(BIN)/python -m tests.release.test_surface
	npx --yes @bufbuild/buf@1.76.0 build protos --exclude-source-info --output protos/released.binpb

# The wheel, installed far from the source, must run the demo.
wheel-check: .venv/has-base
	set -e; away=$$(mktemp -d); trap 'rm -r "$$away"' EXIT; \
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir "$$away" .; \
	$(PYTHON) -m venv "$$away/venv"; cd "$$away"; \
	venv/bin/pip install --quiet gpuferry-*.whl; venv/bin/gpuferry demo

.venv/has-base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

build/%.so: tests/rdma/%.c
	mkdir -p build
	$(CC) -O2 -Wall -shared -fPIC -o $@ $<

.venv/has-pyverbs: .venv/has-test
	$(BIN)/python -c 'import pyverbs.qp' 2>/dev/null || tests/rdma/guest/install-pyverbs .venv
	$(BIN)/python -m compileall -q clients service tests
	touch $@

.venv/has-schemas: tests/deploy/requirements.txt .venv/has-test
	$(BIN)/pip install --quiet --requirement $<
	touch $@

.venv/has-%: .venv/has-base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-tools/ready: tools/requirements.txt
	$(PYTHON) -m venv .venv-tools
	$(TOOLS)/pip install --quiet --requirement $<
	touch $@
