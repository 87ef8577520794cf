"""`tensor_transport="YR"`."""

import os
import signal

import pytest
import ray
import torch
from actors import UNUSUAL_FORMS, member

import ray_ascend
from support import MIB, describe, describe_all, pattern, used_bytes, wait_until, zoo


@pytest.fixture(scope="module")
def pair(cluster):
    for _ in range(2):
        ray_ascend.register_yr_tensor_transport(["cpu"])
    return member(), member()


def by_yr(method):
    return method.options(tensor_transport="YR").remote


def test_each_reader_gets_every_tensor_equal_and_its_own_to_write(pair):
    sender, reader = pair
    ref, expected = by_yr(sender.zoo)(), describe_all(zoo())
    for _ in range(2):
        assert ray.get(reader.describe_and_overwrite.remote(ref)) == expected
    assert describe_all(ray.get(ref)) == expected


def test_sparse_quantized_and_meta_tensors_arrive_too(pair):
    sender, reader = pair
    assert ray.get(reader.plain_forms.remote(by_yr(sender.unusual)())) == UNUSUAL_FORMS


def test_a_result_may_have_no_tensors(pair):
    sender, reader = pair
    assert ray.get(reader.call.remote(len, by_yr(sender.call)(list, "abc"))) == 3


def test_target_buffers_are_filled_and_returned(pair):
    ref, target = by_yr(pair[0].pattern)(5, MIB), torch.zeros(MIB, dtype=torch.uint8)
    ray.experimental.set_target_for_ref(ref, [target])
    assert ray.get(ref) is target
    assert describe(target) == describe(pattern(5, MIB))


def test_the_driver_can_put_and_an_actor_can_register_again(pair):
    ref = ray.put({"a": pattern(6, MIB)}, _tensor_transport="YR")
    ray.get(pair[1].call.remote(ray_ascend.register_yr_tensor_transport))
    assert ray.get(pair[1].describe_and_overwrite.remote(ref)) == {"a": describe(pattern(6, MIB))}


def test_a_result_is_freed_with_its_ref(pair):
    ref = by_yr(pair[0].pattern)(1, 64 * MIB)
    wait_until(lambda: used_bytes() >= 64 * MIB)
    del ref
    wait_until(lambda: used_bytes() < 64 * MIB)


def test_a_killed_senders_result_is_freed_and_its_reader_lives_on(pair):
    sender, reader = member(), pair[1]
    ref = by_yr(sender.pattern)(1, 64 * MIB)
    wait_until(lambda: used_bytes() >= 64 * MIB, 60)
    os.kill(ray.get(sender.pid.remote()), signal.SIGKILL)
    wait_until(lambda: used_bytes() < 64 * MIB, 60)
    with pytest.raises(ray.exceptions.RayTaskError, match="not in the store"):
        ray.get(reader.call.remote(len, ref))
    assert ray.get(reader.call.remote(len, "ab")) == 2
