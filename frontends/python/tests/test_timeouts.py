"""The times that a program can set."""

import contextlib
import os
import signal

import numpy as np
import pytest

import ray_ascend
from support import output_of, start_python, wait_until, workers

pytestmark = [pytest.mark.usefixtures("store"), pytest.mark.slow]

SENT = np.arange(1 << 18)


@contextlib.contextmanager
def frozen_worker():
    (worker,) = workers()
    os.kill(worker, signal.SIGSTOP)
    try:
        wait_until(lambda: ") T " in open(f"/proc/{worker}/stat").read())  # noqa: SIM115
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def test_a_time_limit_ends_the_calls_in_its_block_only():
    handle = ray_ascend.put([SENT])
    limit = ray_ascend.time_limit(0.5)
    with frozen_worker(), pytest.raises(ray_ascend.TimedOutError, match="deadline"), limit:
        ray_ascend.get(handle)
    assert np.array_equal(ray_ascend.get(handle)[0], SENT)


def test_the_timeout_of_a_request_is_set_and_earlier_objects_stay():
    handle = ray_ascend.put([SENT])
    ray_ascend.set_timeouts(request=60)
    try:
        assert np.array_equal(ray_ascend.get(handle)[0], SENT)
        limit = ray_ascend.time_limit(11)  # The default timeout would end the get first.
        with frozen_worker(), pytest.raises(ray_ascend.TimedOutError), limit:
            ray_ascend.get(handle)
    finally:
        ray_ascend.set_timeouts()


def test_a_dead_senders_object_goes_with_the_lease_that_it_set():
    program = """
        import os, numpy, ray_ascend
        ray_ascend.set_timeouts(lease=3)
        print(ray_ascend.put([numpy.arange(1 << 18)]).to_json(), flush=True)
        os._exit(0)
    """
    handle = ray_ascend.Handle(output_of(start_python(program)))

    def is_gone():
        with contextlib.suppress(ray_ascend.ExpiredError):
            return not ray_ascend.get(handle)
        return True

    wait_until(is_gone, 25)  # The default lease would outlast this.


@pytest.mark.parametrize("time", [-1, float("nan"), "3"])
def test_what_is_no_time_is_refused(time):
    with pytest.raises(ray_ascend.InvalidInputError, match="`lease`"):
        ray_ascend.set_timeouts(lease=time)
