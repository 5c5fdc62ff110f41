PYTHON ?= python3

.PHONY: demo test lint vignettes clean

demo: .venv/demo/ready
	.venv/demo/bin/python examples/german_credit.py

test: .venv/dev/ready
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .venv/dev/bin/python -m pytest -q -n 2

lint: .venv/dev/ready
	.venv/dev/bin/ruff check .
	.venv/dev/bin/ruff format --check .
	.venv/dev/bin/mypy
	.venv/dev/bin/lint-imports

vignettes: .venv/dev/ready
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .venv/dev/bin/python -m vignettes.build
	.venv/dev/bin/python -m docs.make_reference

.venv/demo/ready: EXTRA = report
.venv/dev/ready: EXTRA = dev
.venv/%/ready: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRA)]"
	touch $@

clean:
	rm -rf .venv build dist *.egg-info
