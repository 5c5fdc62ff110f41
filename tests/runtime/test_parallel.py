import os
import threading

import joblib
import pytest

from mmstats import Control, MMStatsError
from mmstats.runtime.parallel import parallel_map


def test_processes_keep_the_order_and_take_lambdas():
    answers = parallel_map(lambda x: (x * x, os.getpid()), range(6), n_jobs=2)
    assert [square for square, _ in answers] == [0, 1, 4, 9, 16, 25]
    assert os.getpid() not in {pid for _, pid in answers}


def test_an_open_client_does_the_work_only_when_asked():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(
        processes=False,
        n_workers=1,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ):
        unasked = parallel_map(lambda _: threading.current_thread().name, [0, 1])
        with joblib.parallel_config(backend="dask"):
            answers = parallel_map(lambda x: (x, threading.current_thread().name), [(1, 2), (1, 2), "a"])
            here = parallel_map(lambda _: threading.current_thread().name, [0, 1], n_jobs=1)
    assert [item for item, _ in answers] == [(1, 2), (1, 2), "a"]
    assert all("Dask" in name for _, name in answers)
    assert here == unasked == [threading.current_thread().name] * 2


def test_the_bar_is_shown_when_asked_for(capsys):
    parallel_map(abs, [1, 2], control=Control(progress=True), description="Folds")
    assert "Folds" in capsys.readouterr().err


@pytest.mark.parametrize("n_jobs", [0, 1.5, "2", True])
def test_bad_n_jobs(n_jobs):
    with pytest.raises(MMStatsError, match="n_jobs must be"):
        parallel_map(abs, [1], n_jobs=n_jobs)
