PYTHON ?= python3
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# pip compiles nothing here, so without bytecode each process that a test starts would compile pandas again.
unexport PYTHONDONTWRITEBYTECODE
# Each "name>=version" of setup.cfg, as "name==version".
MINIMUMS = $(shell sed -nE 's/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg)

.PHONY: demo test test-oldest lint vignettes clean

demo: .venv/demo/ready
	.venv/demo/bin/python examples/german_credit.py

test: .venv/dev/ready
	$(ONE_THREAD) .venv/dev/bin/python -m pytest -q -n 2 --dist worksteal

test-oldest: .venv/oldest/ready
	$(ONE_THREAD) .venv/oldest/bin/python -m pytest -q -n 2 --dist worksteal

lint: .venv/dev/ready
	.venv/dev/bin/ruff check .
	.venv/dev/bin/ruff format --check .
	.venv/dev/bin/mypy
	.venv/dev/bin/lint-imports

vignettes: .venv/dev/ready
	$(ONE_THREAD) .venv/dev/bin/python -m vignettes.build
	.venv/dev/bin/python -m docs.make_reference

.venv/demo/ready: EXTRA = report
.venv/dev/ready: EXTRA = dev
.venv/oldest/ready: EXTRA = test
.venv/oldest/ready: PINS = $(MINIMUMS)
.venv/%/ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRA)]" $(PINS)
	touch $@

clean:
	rm -rf .venv build dist *.egg-info
