"""Two worker processes on this machine. The last test ends one of them."""

import os
import signal
import time
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.errors import DataError

pytest.importorskip("dask.dataframe")
pytest.importorskip("distributed")
import distributed

from benchmarks import dask_scale as scale
from mmstats.engine import dask_rows
from mmstats.runtime.parallel import parallel_map

pytestmark = pytest.mark.filterwarnings("ignore:A level is absent")

MIXTURE = {"components": 2, "control": {"restarts": 4}}


@pytest.fixture(scope="module")
def cluster():
    with scale.local_cluster("2GB") as cluster:
        yield cluster


def workers_that_ran(stream, name):
    return {task["worker"] for task in stream.data if name in str(task["key"])}


def is_idle(cluster):
    """Whether the scheduler forgets every task, which takes it a moment."""
    for _ in range(3000):
        if not cluster.scheduler.tasks:
            return True
        time.sleep(0.01)
    return False


def test_both_workers_fit_a_mixture_and_then_let_go(cluster, data, split, assert_same):
    options = {"components": 2, "select": False, "control": {"restarts": 1}}
    with distributed.Client(cluster):
        with distributed.get_task_stream() as stream:
            found = mmstats.fit("t ~ x + a", split(data, (0, 0, 1200, 2400)), **options)
        assert len(workers_that_ran(stream, "mmstats-pass")) == 2
        assert is_idle(cluster)
        predicted = found.predict(split(data)).compute()
    expected = mmstats.fit("t ~ x + a", data, **options)
    assert_same(found, expected)
    pd.testing.assert_series_equal(predicted, expected.predict(data), rtol=0, atol=1e-6)


def test_an_error_on_a_worker_comes_back_and_nothing_stays(cluster, data, split):
    with distributed.Client(cluster):
        with pytest.raises(DataError, match="The response k is negative") as caught:
            mmstats.fit("k ~ x", split(data.assign(k=-data.k)), family="poisson")
        assert caught.tb is not None
        assert is_idle(cluster)


def test_the_starts_of_a_mixture_run_on_the_cluster(cluster, data, assert_same):
    expected = mmstats.fit("t ~ x", data, **MIXTURE)
    with distributed.Client(cluster), distributed.get_task_stream() as stream:
        mmstats.fit("t ~ x", data, **MIXTURE)
        with joblib.parallel_config(backend="dask"):
            found = mmstats.fit("t ~ x", data, **MIXTURE)
    # Only the fit that asked.
    assert sum("call_alone" in str(task["key"]) for task in stream.data) == 4
    assert_same(found, expected)


def test_cross_validation_runs_on_the_cluster(cluster, data):
    expected = mmstats.cross_validate("t ~ x", data, cv=2, repeats=1, **MIXTURE)
    with (
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
        distributed.get_task_stream() as stream,
    ):
        found = mmstats.cross_validate("t ~ x", data, cv=2, repeats=1, **MIXTURE)
    # The four starts of the whole fit, and one task a fold, whose starts stay on its worker.
    assert sum("call_alone" in str(task["key"]) for task in stream.data) == 4 + 2
    assert str(found.summary()) == str(expected.summary())


def test_the_data_are_sent_once_and_ctrl_c_cancels_the_rest(cluster, monkeypatch):
    sent = []

    class Nap:
        def __reduce__(self):
            sent.append(self)
            return partial, (time.sleep,)

    def interrupt(bar):
        raise KeyboardInterrupt

    with distributed.Client(cluster), joblib.parallel_config(backend="dask"):
        parallel_map(Nap(), [0])
        for_one = len(sent)
        parallel_map(Nap(), [0] * 20)
        assert len(sent) == 2 * for_one > 0
        monkeypatch.setattr("tqdm.tqdm.update", interrupt)
        with distributed.get_task_stream() as stream:
            with pytest.raises(KeyboardInterrupt):
                parallel_map(time.sleep, [0.2] * 100)
            assert is_idle(cluster)
        assert len(stream.data) < 50


def test_the_benchmark_at_a_small_size(cluster, tmp_path):
    scale.write_files(tmp_path, 12_000, 6000)
    with distributed.Client(cluster) as client:
        table, (single, grouped) = scale.measure(client, tmp_path)
    assert [row["Workers lost"] for row in table] == [0, 0]
    expected = mmstats.fit(scale.FORMULA, pd.read_parquet(tmp_path))
    np.testing.assert_allclose(single.params, expected.params, atol=1e-6)
    assert grouped.nobs == 12_000


def test_the_answer_survives_a_lost_worker(cluster, data, split, assert_same, monkeypatch):
    compute, held, lost = dask_rows.Scheduler.compute, [], []

    def compute_with_a_loss(self, graph, keys):
        held.append([value for value in graph.values() if isinstance(value, distributed.Future)])
        # By now the blocks have been rebased, and the fit is under way.
        if len(held) == 8:
            # Dask may have copied some partitions to both workers. One that it has not must be lost.
            address = min(filter(None, client.who_has(held[-1]).values()), key=len)[0]
            lost.append(client.run(os.getpid, workers=[address])[address])
            os.kill(lost[0], signal.SIGKILL)
        return compute(self, graph, keys)

    monkeypatch.setattr(dask_rows.Scheduler, "compute", compute_with_a_loss)
    with distributed.Client(cluster) as client:
        found = mmstats.fit("y ~ x + a", split(data), groups="g")
        assert lost[0] not in client.run(os.getpid).values()
    assert len(held) > 12
    assert {future.key for future in held[7]}.isdisjoint(future.key for future in held[1])
    assert_same(found, mmstats.fit("y ~ x + a", data, groups="g"))
