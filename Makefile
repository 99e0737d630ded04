PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
# Where CPU builds of torch are published. Leave it empty to take pip's default build.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
FUZZ_MINUTES ?= 20

BIN := $(VENV)/bin
TORCH := $(shell grep '^torch==' constraints.txt)
PYTEST := -m pytest -q -n 2 --dist loadgroup
INTEGRATION := tests/integrations tests/hub tests/checkpoint tests/container tests/tensor/test_kept_models.py tests/test_compatibility.py
BENCHMARKS := speed sizes loading memory in_memory
export HF_HUB_DISABLE_TELEMETRY = 1

# $(call new_venv,PYTHON,FOLDER): a virtual environment with torch, the CPU build where it is to be had.
define new_venv
	$(1) -m venv $(2)
	$(2)/bin/pip install -q '$(TORCH)+cpu' 2>/dev/null \
	  || { test -n '$(TORCH_INDEX)' && $(2)/bin/pip install -q --retries 1 --index-url '$(TORCH_INDEX)' '$(TORCH)'; } \
	  || $(2)/bin/pip install -q '$(TORCH)'
endef

.PHONY: demo test sweep lint notebooks bench fuzz compat clean
.PRECIOUS: $(VENV)/with-% .venv-compat/%/ready

demo: $(VENV)/with-plot
	$(BIN)/python docs/demo.py

test: lint
	$(BIN)/python $(PYTEST)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(VENV)/with-dev
	PYTHONPATH=. $(BIN)/python tests/scripts/operators.py
	PYTHONPATH=. $(BIN)/python tests/scripts/architectures.py

notebooks: $(VENV)/with-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute notebooks/*.ipynb

bench: $(VENV)/with-bench
	for name in $(BENCHMARKS); do HF_HUB_DISABLE_PROGRESS_BARS=1 $(BIN)/python benchmarks/$$name.py || exit; done

# A new process each minute, on one corpus: atheris 3.0 leaks the result of every comparison of NumPy arrays.
fuzz: $(VENV)/with-fuzz
	for _ in $$(seq $(FUZZ_MINUTES)); do PYTHONPATH=. $(BIN)/python tests/scripts/fuzz.py -max_total_time=60 || exit; done

compat: compat-5.0 compat-5.17 compat-newest compat-ptwm

compat-%: .venv-compat/%/ready
	.venv-compat/$*/bin/python $(PYTEST) -m 'not download' $(INTEGRATION)

clean:
	rm -rf $(VENV) .venv-compat build

$(VENV)/ready:
	$(call new_venv,$(PYTHON),$(VENV))
	touch $@

$(VENV)/with-%: $(VENV)/ready pyproject.toml constraints.txt
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@

# What each compatibility environment installs. Its other packages are the newest that fit.
NEEDS_5.0 := -e '.[test]' 'transformers==5.0.*'
NEEDS_5.17 := -e '.[test]' 'transformers==5.17.*'
NEEDS_newest := -e '.[test]'
NEEDS_ptwm := -e '.[test,ptwm]'

.venv-compat/%/ready: pyproject.toml
	$(call new_venv,$(if $(filter ptwm,$*),$(PYTHON312),$(PYTHON)),$(@D))
	$(@D)/bin/pip install -q '$(TORCH)' $(NEEDS_$*)
	touch $@
