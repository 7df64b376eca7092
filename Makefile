# make run        open the chat; ARGS="--resume" passes options
# make test       the tests that need no GPU, network or torch; ARGS goes to pytest
# make test-gpu   the kernel and model tests on CUDA; fails without a GPU
# make lint       ruff and mypy
#
# Each target installs what it needs into .venv. With PYTHON=python3 it uses that interpreter as
# it is and installs nothing. BASE_PYTHON chooses the interpreter that .venv is made from, and
# CUDA=cuda12, CUDA=cuda13 or CUDA= overrules the driver.

VENV ?= .venv
BASE_PYTHON ?= $(shell for name in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$name && break; done)

# CUDA 13 needs driver 580 and a Turing card or later.
ifneq ($(origin CUDA),command line)
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && /^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')
endif

ifeq ($(origin PYTHON),command line)
installed =
else
PYTHON := $(VENV)/bin/python
installed = $(addprefix $(VENV)/installed-,$(1))
endif

.PHONY: run test test-gpu lint

run: $(call installed,base $(CUDA))
	@$(PYTHON) -m glmchat $(ARGS)

test: $(call installed,test)
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

test-gpu: $(call installed,test $(CUDA))
	$(PYTHON) -m pytest --device cuda $(ARGS)

lint: $(call installed,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

$(VENV)/bin/pip:
	$(or $(BASE_PYTHON),$(error glmchat needs Python 3.11 or later, and found none)) -m venv $(VENV)

$(VENV)/installed-base: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --disable-pip-version-check -e .
	@touch $@

# The two builds of CuPy share their files, so the other one must go first.
$(VENV)/installed-cuda%: pyproject.toml | $(VENV)/bin/pip
	@$(PYTHON) -m pip uninstall -qq -y cupy-cuda12x cupy-cuda13x && rm -f $(VENV)/installed-cuda*
	$(PYTHON) -m pip install --disable-pip-version-check -e ".[cuda$*]"
	@touch $@

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --disable-pip-version-check -e ".[$*]"
	@touch $@
