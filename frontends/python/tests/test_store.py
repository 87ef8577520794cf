"""A Ray job's own store: who starts it, where it runs and when it ends."""

import os
import shutil
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import ray_ascend
from ray_ascend.utils import cleanup_yr_resources, start_etcd
from ray_ascend.utils.yr_utils import ensure_yr_backend_initialized, get_yr_backend_info
from support import run_python, run_ray, stores, wait_until, workers

pytestmark = pytest.mark.slow

SENT = np.arange(1 << 20)


@ray.remote(num_cpus=0)
class Holder:
    def put(self, ttl=None):
        return ray_ascend.put([SENT], ttl=ttl)

    def holds_what_was_sent(self, handle):
        return np.array_equal(ray_ascend.get(handle)[0], SENT)


@pytest.fixture
def two_nodes():
    options = {"num_cpus": 1, "object_store_memory": 100 << 20}
    head = {**options, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(node_ip_address="127.0.0.2", resources={"far": 1}, **options)
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    yield cluster
    ray.shutdown()
    cluster.shutdown()
    wait_until(lambda: not workers())


def far_holder():
    return Holder.options(resources={"far": 0.1}).remote()


def test_with_neither_ray_nor_variables_the_error_names_both():
    with pytest.raises(ray_ascend.SetupError, match=r"ray.init.*ray-ascend store serve"):
        ray_ascend.put([SENT])


def test_a_store_outlives_the_actor_that_started_it_and_ends_with_the_job(two_nodes):
    starter = far_holder()
    handle = ray.get(starter.put.remote(600))
    ray.kill(starter)
    assert np.array_equal(ray_ascend.get(handle)[0], SENT)
    assert sorted(address.split(":")[0] for address in stores()) == ["127.0.0.1", "127.0.0.2"]
    ray.shutdown()
    wait_until(lambda: not workers())


def test_a_tasks_process_stays_until_what_it_has_put_is_released():
    @ray.remote(max_calls=1)
    def produce():
        return os.getpid(), ray_ascend.put([SENT])

    with run_ray():
        ray_ascend.start_store()
        process, handle = ray.get(produce.remote())
        time.sleep(7)
        assert Path(f"/proc/{process}").exists()
        assert np.array_equal(ray_ascend.get(handle)[0], SENT)
        handle.release()
        wait_until(lambda: not Path(f"/proc/{process}").exists(), 60)


def test_a_node_has_a_worker_only_while_it_needs_one(two_nodes):
    handle = ray_ascend.put([SENT])
    assert len(workers()) == 1
    for _ in range(2):
        reader = far_holder()
        assert ray.get(reader.holds_what_was_sent.remote(handle))
        assert len(workers()) == 2
        ray.get(reader.__ray_call__.remote(lambda _: setattr(ray_ascend._store, "_connection", 0)))
        handle.release()
        wait_until(lambda: len(workers()) == 1, 90)
        handle = ray_ascend.put([SENT])


def test_upstreams_variables_give_each_node_a_worker_on_etcd(two_nodes, monkeypatch):
    address, etcd, folder = start_etcd()
    try:
        with pytest.raises(ray_ascend.SetupError, match="address already in use"):
            start_etcd(client_port=int(address.split(":")[1]), max_retries=1)
        monkeypatch.setenv("YR_DS_INIT_MODE", "etcd")
        monkeypatch.setenv("YR_DS_ETCD_ADDRESS", address)
        monkeypatch.setenv("YR_DS_WORKER_PORT", "31555")
        monkeypatch.setenv("YR_DS_WORKER_ARGS", "--shared_memory_size_mb 128")
        ray_ascend.register_yr_tensor_transport(devices=["cpu"])
        sizes = {where: store["capacity_bytes"] >> 20 for where, store in stores().items()}
        assert sizes == {"127.0.0.1:31555": 128, "127.0.0.2:31555": 128}
        assert get_yr_backend_info() == {
            "init_mode": "etcd",
            "worker_args": "--shared_memory_size_mb 128",
            "etcd_address": address,
            "metastore_address": None,
            "node_worker_addresses": {node: f"{node}:31555" for node in ("127.0.0.1", "127.0.0.2")},
        }
        handle, reader = ray_ascend.put([SENT]), far_holder()
        assert ray.get(reader.holds_what_was_sent.remote(handle))
        for _ in range(2):
            cleanup_yr_resources()
            assert not workers()
    finally:
        etcd.kill()
        etcd.wait()
        shutil.rmtree(folder)


def test_a_store_that_cannot_start_says_why_and_a_lost_one_is_replaced():
    with run_ray(), socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ray_ascend.SetupError, match=str(port)):
            ensure_yr_backend_initialized(worker_port=port)

        holder = Holder.remote()
        for end in (ray_ascend.stop_store, kill_head, ray_ascend.stop_store):
            handle = ray_ascend.put([SENT])
            assert ray.get(holder.holds_what_was_sent.remote(handle))
            end()
            wait_until(lambda: not workers())


def test_a_publish_that_meets_a_replaced_store_keeps_the_floats_that_a_generator_names():
    with run_ray():
        weights = ray_ascend.Weights("policy", {"w": np.ones(4, np.float32)})
        assert weights.newest() is None
        kill_head()
        wait_until(lambda: not workers())
        weights.publish(1, dtype="float16", keep_float32=(name for name in ["w"]))
        assert weights.published() == {"w": ("float32", (4,))}


def kill_head():
    head = ray_ascend._job_store.find_head()
    os.kill(ray.get(head.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


@pytest.mark.parametrize("version", ["2.47.1", "2.48.0", "2.54.0", "2.55.1"])
def test_our_own_calls_work_on_an_older_ray_with_no_ray_cpp_or_torch(version, tmp_path):
    program = """
        import numpy as np, ray, ray_ascend
        from support import run_ray

        @ray.remote(num_cpus=0)
        class Rank:
            def run(self, rank):
                with ray_ascend.Communicator(rank, 2, device=rank) as group:
                    group.all_reduce(summed := np.ones(9000, np.float32))
                return ray_ascend.put({"summed": summed})

        with run_ray():
            ranks = [Rank.remote() for _ in range(2)]
            for handle in ray.get([one.run.remote(rank) for rank, one in enumerate(ranks)]):
                assert ray_ascend.get(handle)["summed"].tolist() == [2] * 9000
            assert not ray_ascend._store_actors._has_ended(ray.get_runtime_context().get_job_id())
            try:
                ray_ascend.register_hccl_collective_backend()
            except ray_ascend.UnsupportedError as error:
                print(str(error).partition(". ")[0])
    """
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    output = run_python(
        program,
        python=f"{os.environ['TESTS_SDKS']}/plain-ray-{version}/bin/python",
        PYTHONPATH=f"{os.environ['PYTHONPATH']}:{tmp_path}",
        RAY_ASCEND_SIM="2",
        RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES="1",
    )
    assert output.splitlines()[-1] == f"the HCCL backend needs Ray 2.56, and this is {version}"
