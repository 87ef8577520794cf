"""The real TransferQueue, on our back end."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

from support import MIB, describe, run_python, run_ray, serve_store, stores, wait_until

os.environ["PYTHONPATH"] += os.pathsep + os.environ["TESTS_TENSORDICT"]
sys.path.append(os.environ["TESTS_TENSORDICT"])
import transfer_queue as tq  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402
from tensordict import NonTensorStack, TensorDict  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*prototype")]
MANUAL = (Path(__file__).parents[3] / "docs/from-python.md").read_text()
[START] = re.findall(r"```python\n(import ray_ascend.transfer_queue.*?)```", MANUAL, re.DOTALL)


@pytest.fixture(scope="module", autouse=True)
def queue():
    with serve_store(512), run_ray():
        exec(START, {"transfer_queue": tq, "OmegaConf": OmegaConf})
        yield
        tq.close()


def sample(number):
    return {
        "tokens": torch.arange(number * 3000) + number,
        "positions": torch.full((3, number), number),
        "reward": torch.tensor(number / 2),
        "text": f"text {number}",
    }


def put_batch(partition, numbers):
    def column(field):
        return [sample(number)[field] for number in numbers]

    fields = {
        "tokens": torch.nested.nested_tensor(column("tokens"), layout=torch.jagged),
        "positions": torch.nested.nested_tensor(column("positions")),
        "reward": torch.stack(column("reward")),
        "text": np.array(column("text"), dtype=object),
    }
    tq.kv_batch_put(list(map(str, numbers)), partition, TensorDict(fields, len(numbers)))


def assert_has(partition, numbers):
    got = tq.kv_batch_get(list(map(str, numbers)), partition)
    assert list(got["text"]) == [sample(number)["text"] for number in numbers]
    for field in ("tokens", "positions", "reward"):
        expected = [describe(sample(number)[field]) for number in numbers]
        assert list(map(describe, got[field].unbind())) == expected


def buffers():
    return sum(store["buffers"] or 0 for store in stores().values())


def test_samples_of_any_puts_make_one_batch_and_go_when_all_are_cleared():
    # It imports nothing of ours, and has ended before its samples are read.
    @ray.remote(max_calls=1)
    def produce(samples):
        import transfer_queue

        transfer_queue.init()
        for key, fields in samples.items():
            transfer_queue.kv_put(key, "mixed", fields)

    put_batch("mixed", [1, 2, 3, 4])
    ray.get(produce.remote({str(number): sample(number) for number in (4, 5, 6)}))
    assert_has("mixed", [6, 1, 4, 3, 5])
    wait_until(lambda: buffers() == 4)
    tq.kv_clear(["1", "3", "5"], "mixed")
    assert_has("mixed", [2, 6])
    tq.kv_clear(["2", "4", "6"], "mixed")
    wait_until(lambda: buffers() == 0)


def test_a_missing_sample_is_an_error():
    put_batch("missing", [1, 2])
    client = tq.get_client()
    known = client.kv_retrieve_meta(["1", "2"], "missing")
    tq.kv_clear(["2"], "missing")
    with pytest.raises(tq.storage.StorageKeyNotFoundError, match="1 of the samples lack the field"):
        client.get_data(known)
    tq.kv_clear(["1"], "missing")


def test_closing_a_further_client_costs_no_sample():
    put_batch("kept", [1])
    first = tq.get_client().storage_manager
    type(first)(first.controller_info, first.config).close()
    assert_has("kept", [1])
    tq.kv_clear(["1"], "kept")


def test_a_parser_makes_the_stored_values():
    def load(fields):
        return {"image": [torch.ones(len(path)) for path in fields["image"]]}

    paths = TensorDict({"image": NonTensorStack("a", "abc")}, 2)
    tq.kv_batch_put(["x", "y"], "parsed", paths, data_parser=load)
    assert tq.kv_batch_get(["y"], "parsed")["image"].values().tolist() == [1, 1, 1]
    tq.kv_clear(["x", "y"], "parsed")


@pytest.mark.parametrize("include_storage", [True, False])
def test_a_checkpoint_brings_the_samples_back(tmp_path, include_storage):
    put_batch("saved", [1, 2, 3])
    tq.save_checkpoint(tmp_path / "checkpoint", include_storage=include_storage)
    tq.kv_clear(["1", "2", "3"], "saved")
    tq.load_checkpoint(tmp_path / "checkpoint")
    assert_has("saved", [3, 1, 2])
    tq.kv_clear(["1", "2", "3"], "saved")


def test_a_checkpoint_keeps_each_partitions_own_dtypes(tmp_path):
    partitions = {
        "whole": {"rows": torch.tensor([[7, 8]]), "score": torch.tensor([1001])},
        "float": {"rows": torch.tensor([[0.5, 0.75]]), "score": torch.tensor([0.5]).bfloat16()},
    }
    for partition, fields in partitions.items():
        tq.kv_batch_put(["key"], partition, TensorDict(fields, 1))
    for _ in range(2):  # What was loaded is stored in another form.
        tq.save_checkpoint(tmp_path / "checkpoint")
        tq.load_checkpoint(tmp_path / "checkpoint")
    for partition, fields in partitions.items():
        got = tq.kv_batch_get(["key"], partition)
        for field, value in fields.items():
            assert describe(got[field][0]) == describe(value[0])
        tq.kv_clear(["key"], partition)


@pytest.mark.parametrize("end", ["transfer_queue.close()", "pass"])
def test_a_finished_job_leaves_nothing(end):
    start = "import ray, torch, transfer_queue; from omegaconf import OmegaConf; import support"
    job = f"""{start}
ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
{START}
for key in "abcdef":
    transfer_queue.kv_put(key, "left", {{"tokens": torch.ones({MIB})}})
support.wait_until(lambda: support.used_bytes() > {24 * MIB})
{end}"""
    run_python(job)
    # Well within the lease.
    wait_until(lambda: buffers() == 0, 8)
