import json
import tracemalloc
from contextlib import contextmanager

from mmstats.saving.encoding import read_design, write_design


def as_text(saved):
    return json.dumps(saved, allow_nan=False, sort_keys=True)


def reloaded(design, functions=None):
    return read_design(json.loads(as_text(write_design(design))), design.family, functions or {})


@contextmanager
def peak_memory(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()
