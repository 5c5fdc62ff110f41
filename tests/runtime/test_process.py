"""No call changes the process, even beside another in a thread."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import matplotlib
import pytest
from sklearn.model_selection import KFold
from threadpoolctl import threadpool_info, threadpool_limits

import mmstats
from mmstats.runtime.resources import ONE_THREAD

CREDIT = mmstats.datasets.load("german_credit")


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_last_of_two_overlapping_fits_gives_blas_its_threads_back():
    with threadpool_limits(2, "blas"), ExitStack() as first, ExitStack() as second:
        first.enter_context(ONE_THREAD)
        second.enter_context(ONE_THREAD)
        first.close()
        assert blas_threads() == {1}
        second.close()
        assert blas_threads() == {2}


def test_work_in_threads_leaves_warnings_blas_and_the_plot_style_alone(tmp_path):
    def work(number):
        result = mmstats.fit("bad ~ 年齢", CREDIT.rename(columns={"age": "年齢"}), CREDIT.age % 2)
        validation = mmstats.cross_validate(result, cv=KFold(3))
        mmstats.report(result, tmp_path / f"{number}.html", validation=validation)

    def silenced():
        return [
            entry for entry in warnings.filters if entry[0] == "ignore" and issubclass(entry[2], UserWarning)
        ]

    with warnings.catch_warnings(record=True) as caught:
        work(0)
    assert not [warning for warning in caught if warning.category is UserWarning]
    before = silenced(), matplotlib.rcParams["svg.hashsalt"]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
        assert blas_threads() == {2}
    assert (silenced(), matplotlib.rcParams["svg.hashsalt"]) == before


@pytest.mark.filterwarnings("error")
def test_statsmodels_does_not_doubt_a_link_that_the_fit_accepted():
    result = mmstats.fit("credit_amount ~ age", CREDIT, family="gamma(identity)")
    assert result.model.endog.tolist() == CREDIT["credit_amount"].tolist()


def test_a_fit_leaves_no_thread_and_does_not_choose_how_processes_start():
    code = """
import multiprocessing, threading, mmstats
mmstats.cross_validate("bad ~ age", mmstats.datasets.load("german_credit"), cv=2, progress=True)
print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(mmstats.__file__).parents[1], capture_output=True, text=True
    )
    assert done.stdout == "1 None\n", done.stderr
