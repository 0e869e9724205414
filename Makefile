PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv-tools/bin

.PHONY: demo test bench lint generate wheel-check

demo: .venv/has-base
	$(BIN)/gpuferry demo

bench: .venv/has-base
	$(BIN)/gpuferry bench

test: .venv/has-test
	$(BIN)/pytest -q

# Needs Node.js too, for buf.
lint: .venv/has-lint .venv-tools/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx --yes @bufbuild/buf@1.76.0 lint protos
	$(TOOLS)/python tools/generate.py --check
	$(BIN)/python tools/settings_page.py | diff docs/settings.md -

generate: .venv/has-base .venv-tools/ready
	$(TOOLS)/python tools/generate.py
	$(BIN)/python tools/settings_page.py > docs/settings.md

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

.venv/has-%: .venv/has-base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-tools/ready: tools/requirements.txt
	$(PYTHON) -m venv .venv-tools
	$(TOOLS)/pip install --quiet --requirement $<
	touch $@
