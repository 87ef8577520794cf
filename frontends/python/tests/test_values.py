"""`get` gives what `put` was given, whatever holds the tensors."""

import base64
import collections
import functools
import json
import pickle
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from values import (
    Pair,
    Plain,
    Tagged,
    batch,
    containers,
    first_release,
    outlined,
    portrait,
    tensordict,
)

from ray_ascend import Handle, InvalidInputError, get, put
from support import describe_all, serve_store

SORTS = list(containers(0))


@pytest.fixture(scope="module", autouse=True)
def shared_store():
    with serve_store(256):
        yield


def golden(file, name):
    handles = json.loads((Path(__file__).parent / "golden" / file).read_text())
    return pickle.loads(base64.b64decode(handles[name]))


def sent(value):
    return pickle.loads(pickle.dumps(put(value)))


@pytest.mark.parametrize("sort", SORTS)
def test_a_value_comes_back_as_it_was(sort):
    value = containers(1)[sort]
    assert portrait(get(sent(value))) == portrait(value)


@pytest.mark.parametrize("sort", SORTS)
def test_into_becomes_what_was_put(sort):
    value, into = containers(1)[sort], containers(2)[sort]
    assert get(sent(value), into=into) is into
    assert portrait(into) == portrait(value)


def test_into_keeps_its_own_tensors_and_containers():
    into = {"batch": batch(2), "pair": Pair(torch.zeros(2), "old"), "left over": 1}
    held, ids, left = into["batch"], into["batch"]["ids"], into["pair"].left
    get(put({"batch": batch(1), "pair": Pair(torch.ones(2), "new"), "step": 7}), into=into)
    assert list(into) == ["batch", "pair", "step"] and into["pair"].right == "new"
    assert into["batch"] is held and held["ids"] is ids and into["pair"].left is left
    assert portrait(held) == portrait(batch(1)) and left.tolist() == [1, 1]


def test_a_later_change_reaches_no_get():
    def make():
        hidden = Plain(tensor=torch.ones(9000), call=functools.partial(abs, torch.ones(2)))
        ragged = np.array([np.ones(1), np.ones(2)], dtype=object)
        return {"hidden": hidden, "tags": {"a"}, "raw": bytearray(1), "ragged": ragged}

    value = make()
    handle = put(value)
    assert len(pickle.dumps(handle)) < 1000
    for _ in range(2):
        value["hidden"].tensor += 1
        value["hidden"].call.args[0].add_(1)
        value["hidden"].added = value["raw"][0] = value["ragged"][1][0] = 9
        value["tags"].add("b")
        value = get(handle)
        assert value["hidden"].tensor.max() == value["hidden"].call().max() == 1
        assert (value["tags"], value["raw"], len(vars(value["hidden"]))) == ({"a"}, b"\0", 2)
        assert [row.tolist() for row in value["ragged"]] == [[1], [1, 1]]


def test_a_tensor_in_a_mapped_file_is_copied(tmp_path):
    array = np.memmap(tmp_path / "array", np.uint8, "w+", shape=3)
    mapped = tensordict.TensorDict({"a": torch.zeros(3)}, [3]).memmap(tmp_path / "folder")
    handle = put([array, mapped])
    array += 1
    mapped["a"].add_(1)
    array, mapped = get(handle)
    assert array.tolist() == mapped["a"].tolist() == [0, 0, 0] and not mapped.is_memmap()


def test_local_classes_lambdas_and_handles_may_be_inside():
    class Local(Plain):
        pass

    size = 2
    rows = collections.defaultdict(lambda: torch.ones(size))
    view = types.MappingProxyType({"a": torch.arange(2)})
    got = get(put(Local(rows=rows, view=view, inner=put(torch.arange(9000)))))
    assert type(got) is Local and got.rows["new"].tolist() == [1, 1]
    assert type(got.view) is type(view) and got.view["a"].tolist() == [0, 1]
    assert torch.equal(get(got.inner), torch.arange(9000))


def test_any_mapping_of_tensors_keeps_its_names_for_rust_and_for_a_partial_get():
    for sort in ("state dict", "defaultdict", "Sourced", "UserDict", "twice in a dict"):
        value = containers(1)[sort]
        handle, name = put(value), next(iter(value))
        assert describe_all(get(Handle(handle.to_json()))) == describe_all(value)
        part = get(handle, into={name: torch.zeros_like(value[name])})
        assert describe_all(part) == describe_all({name: value[name]})


def test_another_library_may_be_asked_for():
    got = get(put(Plain(a=torch.ones(2).as_subclass(Tagged))), library="numpy")
    assert type(got.a) is np.ndarray and got.a.tolist() == [1, 1]
    with pytest.raises(InvalidInputError, match="TensorDict holds only torch"):
        get(put(batch(1)), library="numpy")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (threading.Lock, "pickle"),
        (lambda: (row for row in ()), "generator"),
        (lambda: (lambda rows: lambda: rows)([]), "captured a list"),
        (lambda: torch.ones(3).to_sparse(), "sparse"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
    ],
)
def test_a_refusal_names_the_field(make, words):
    with pytest.raises(InvalidInputError, match=rf"value\['extra'\]\[1\]\.uid.*{words}"):
        put({"fine": torch.ones(1), "extra": [0, Plain(uid=make())]})


def zeros(size=3):
    return torch.zeros(size)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [{"t": zeros()}], r"tensors were put at into\['rows'\]\[1\]"),
        (lambda: [{"t": zeros()} for _ in range(3)], r"into\['rows'\]\[2\] holds a tensor"),
        (
            lambda: [{"t": zeros()}, {"t": zeros(4)}],
            r"\[1\]\['t'\] is float32\[4\], but float32\[3",
        ),
        (lambda: [{"t": zeros()}, {"t": None}], r"\[1\]\['t'\] is a NoneType, but a Tensor"),
        (lambda: [{"t": zeros()}, Plain(t=zeros())], r"\[1\] is a Plain, but a dict"),
        (lambda: [{"t": zeros()}, {"t": zeros(1).expand(3)}], r"\[1\]\['t'\].*expanded"),
        (lambda: [{"t": zeros()}] * 2, r"\[1\] and into\['rows'\]\[0\] are one object"),
        (lambda: [{"t": one} for one in [zeros()] * 2], r"\[0\]\['t'\] and .* share memory"),
    ],
)
def test_an_into_of_another_form_is_refused_untouched(make, words):
    handle = put({"first": zeros() + 1, "step": 7, "rows": [{"t": zeros() + n} for n in (1, 2)]})
    into = {"first": zeros(), "step": 6, "rows": make()}
    before = portrait(into)
    with pytest.raises(InvalidInputError, match=words):
        get(handle, into=into)
    assert portrait(into) == before


def test_a_tuple_is_filled_only_if_its_other_items_are_right():
    handle, tensor = put(Pair(zeros() + 1, ("text", float("nan")))), zeros()
    with pytest.raises(InvalidInputError, match=r"into\.right differs"):
        get(handle, into=Pair(tensor, "old"))
    assert not tensor.any()
    get(handle, into=Pair(tensor, ("text", float("nan"))))
    assert tensor.all()


def test_one_tensor_that_was_put_twice_fills_two():
    one, into = zeros() + 1, {"a": [zeros()], "b": zeros()}
    get(put({"a": [one], "b": one}), into=into)
    assert into["a"][0].tolist() == into["b"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("library", [torch, np])
def test_targets_may_share_memory_only_where_the_values_agree(library):
    for cut in (
        lambda flat: {"a": flat, "b": flat},
        lambda flat: {"a": flat[:5], "b": flat[3:], "c": flat[4:6]},
        lambda flat: {"a": flat[::2], "b": flat[::2], "c": flat[1::2]},
    ):
        value, flat = cut(library.arange(8)), library.zeros(8, dtype=library.int64)
        with pytest.raises(InvalidInputError, match="'a' and .*'b' share memory"):
            get(put({**value, "b": value["b"] + 1}), into=cut(flat))
        assert not flat.any()
        get(put(value), into=cut(flat))
        assert flat.tolist() == list(range(8))


@pytest.mark.parametrize("name", first_release())
def test_a_handle_of_the_first_release_opens_whole(name):
    handle = golden("marked_handles.json", name)
    expected = first_release()[name]
    assert portrait(get(handle)) == portrait(expected)
    into = get(handle)
    if name == "nested":
        into["tags"].add("changed")
        into["step"], into[3][0] = 0, zeros()
    assert portrait(get(handle, into=into)) == portrait(expected)


def test_handles_with_pickled_outlines_keep_opening():
    for name, expected in outlined().items():
        assert portrait(get(golden("outlined_handles.json", name))) == portrait(expected), name
