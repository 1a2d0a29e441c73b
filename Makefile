# pip prints well over a hundred lines, which matter only if it fails.
QUIETLY = >$@.log 2>&1 || { cat $@.log >&2; exit 1; }

# gpu-check uses the PYTHON that you name, or else .venv, and installs only if there is neither.
CHECK_PYTHON := $(or $(PYTHON),$(wildcard .venv/bin/python))
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast gpu-check lint wheel-check docs site

demo: .venv/installed
	@out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	echo "== 2 of 9 workers lie. First the plain average, which diverges:"; \
	$(BIN)/quorumsgd run examples/digits.yaml --set rule=average --out $$out/average; \
	test $$? = 3 && \
	echo && echo "== The same job with the median:" && \
	$(BIN)/quorumsgd run examples/digits.yaml --set rule=median --out $$out/median && \
	echo && echo "== With the default defence:" && \
	$(BIN)/quorumsgd run examples/digits.yaml --set rule=auto --out $$out/default && \
	echo && echo "== And with nobody lying:" && \
	$(BIN)/quorumsgd run examples/digits.yaml --set rule=auto --set attack=none --set f=0 --out $$out/clean && \
	echo && grep model_sha256 $$out/default/summary.json $$out/clean/summary.json && \
	cmp $$out/default/model.safetensors $$out/clean/model.safetensors && \
	echo "== Under attack, the default has trained the clean run's model, bit for bit."

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

test-fast: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

gpu-check: $(if $(CHECK_PYTHON),,.venv/installed-dev)
	@$(or $(CHECK_PYTHON),$(BIN)/python) -m benchmarks.gpu_check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml
	$(if $(shell command -v actionlint),actionlint,@echo "actionlint is not on PATH, so the workflow was checked only against its schema.")

wheel-check: .venv/installed-dev
	.ci/check-install $(BIN)/python

docs: .venv/installed
	$(BIN)/python -m docs.generate

site: .venv/installed-dev
	$(BIN)/mkdocs build

.venv/installed: setup.cfg
	@echo "installing into .venv, which can take a few minutes (pip's log is $@.log) ..."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install -e . $(QUIETLY)
	@touch $@

.venv/installed-dev: .venv/installed
	@echo "installing the tests' packages into .venv (pip's log is $@.log) ..."
	@$(BIN)/pip install -e '.[dev,flower,lightning,metrics,mlflow,parquet,privacy,prometheus,tensorboard,text,transformers]' $(QUIETLY)
	@touch $@
