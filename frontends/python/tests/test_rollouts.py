"""Ragged columns, some rows of a batch, and many handles at once."""

import collections
import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from values import tensordict

from ray_ascend import ExpiredError, Handle, InvalidInputError, get, put
from support import MIB, describe, serve_store

pytestmark = pytest.mark.filterwarnings("ignore:.*prototype")
Sample = collections.namedtuple("Sample", "image label")


@pytest.fixture(scope="module", autouse=True)
def shared_store():
    with serve_store(512):
        yield


def sent(value):
    return pickle.loads(pickle.dumps(put(value)))


def jagged(rows):
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def rows_of(nested):
    return [describe(row) for row in nested.unbind()]


def tokens(samples, scale=1):
    return [torch.arange(sample * scale) + 1000 * sample for sample in samples]


def nested_forms():
    from_jagged = torch.nested.nested_tensor_from_jagged
    values, offsets = torch.arange(24.0).view(8, 3), torch.tensor([0, 1, 5, 8])
    return {
        "jagged": jagged(tokens([3, 0, 5])),
        "wide": from_jagged(values, offsets.int()),
        "gaps": from_jagged(values, offsets, torch.tensor([1, 2, 0])),
        "last axis": from_jagged(values.T.contiguous(), offsets, jagged_dim=2),
        "transposed": from_jagged(values, offsets).transpose(1, 2),
        "computed": from_jagged(values.clone().requires_grad_(), offsets) * 2,
        "strided": torch.nested.nested_tensor([values[:2], values[3:, :1], values[:0]]),
    }


@pytest.mark.parametrize("form", nested_forms())
def test_a_nested_tensor_arrives_whole_or_by_rows_in_any_container(form):
    nested = nested_forms()[form]
    rows = rows_of(nested)
    for wrap, unwrap in (
        (lambda one: one, lambda one: one),
        (lambda one: {"x": one}, lambda one: one["x"]),
        (lambda one: (torch.ones(3), {"deep": one}), lambda one: one[1]["deep"]),
        (lambda one: tensordict.TensorDict({"x": one}, 3), lambda one: one["x"]),
    ):
        with sent(wrap(nested)) as handle:
            whole = unwrap(get(handle))
            assert (whole.layout, whole.requires_grad, rows_of(whole)) == (
                nested.layout,
                False,
                rows,
            )
            assert rows_of(unwrap(get(handle, rows=[2, 0, 0]))) == [rows[2], rows[0], rows[0]]


def test_a_strided_nested_tensor_may_have_no_rows():
    with sent(torch.nested.nested_tensor([], dtype=torch.int32)) as handle:
        got = get(handle)
    assert (got.is_nested, got.dtype, got.unbind()) == (True, torch.int32, ())


def test_ragged_columns_that_could_be_added_still_can_and_pad_to_their_longest_row():
    first = jagged(tokens([3, 1, 2])).float()
    handle = put({"first": first, "second": first * 2})
    for got, longest in ((get(handle), 3), (get(handle, rows=[1, 2]), 2)):
        total = got["first"] + got["second"]
        assert torch.equal(total.values(), 3 * got["first"].values())
        assert got["first"].to_padded_tensor(0).shape[1] == longest


def test_a_large_ragged_column_is_neither_padded_nor_copied():
    column = jagged([torch.ones(MIB), *(torch.ones(1) for _ in range(999))])
    handle = put({"column": column})
    assert json.loads(handle.to_json())["bytes"] < 5 * MIB
    for got in (get(handle), get(handle, rows=range(500))):
        address = got["column"].values().data_ptr()
        with open("/proc/self/maps") as mappings:
            shared = [line.split()[0].split("-") for line in mappings if "datasystem" in line]
        assert any(int(start, 16) <= address < int(end, 16) for start, end in shared)


@dataclasses.dataclass
class Rollouts:
    batch: object
    extra: dict
    settings: dict


def rollouts(samples):
    """The same for any choice of samples as `rows` must give."""
    numbers = torch.tensor(samples, dtype=torch.int64)
    texts = [f"text {sample}" for sample in samples]
    images = np.empty(len(samples), object)
    images[:] = [{"pixels": torch.full((sample, 2), sample)} for sample in samples]
    fields = {
        "tokens": jagged(tokens(samples, 1000)),
        "inner": {"values": numbers * 2.0, "offsets": numbers[:, None].expand(-1, 3)},
        "prompt": tensordict.NonTensorStack(*texts),
        "uid": np.array(texts, dtype=object),
    }
    extra = {
        "source": np.array(texts, dtype="U9"),
        "texts": texts,
        "collated": tuple(texts),
        "zipped": tuple(samples),
        "advantages": numbers.numpy() / 2,
        "images": images,
        "listed": tokens(samples),
        "pairs": [Sample(jagged(tokens([1, sample])), sample) for sample in samples],
    }
    settings = {"stop": [1, 2], "step": torch.tensor(7), "shape": (1, 2, 3, 4, 5), "name": "x"}
    return Rollouts(tensordict.TensorDict(fields, len(samples)), extra, settings)


def plain(value):
    if isinstance(value, torch.Tensor):
        return rows_of(value) if value.is_nested else describe(value)
    if isinstance(value, tensordict.TensorDict):
        return value.batch_size, {key: plain(value[key]) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, np.ndarray):
        return value.dtype, plain(value.tolist())
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    if isinstance(value, dict | Rollouts):
        return {key: plain(one) for key, one in getattr(value, "__dict__", value).items()}
    return value


@pytest.mark.parametrize("rows", [[4, 1, 2, 2], range(1, 6, 2), torch.tensor([5]), np.arange(6)])
def test_rows_are_taken_of_every_kind_of_column(rows):
    with sent(rollouts(list(range(6)))) as handle:
        assert plain(get(handle)) == plain(rollouts(list(range(6))))
        assert plain(get(handle, rows=rows)) == plain(rollouts([int(row) for row in rows]))


def test_samples_that_share_a_tensor_each_get_it():
    shared = [
        {"prompt": torch.arange(3), "ragged": jagged(tokens([1, 2]))},
        {"prompt": torch.ones(2)},
    ]
    for sample in shared:
        group = [{**sample, "response": torch.full((2,), number)} for number in range(3)]
        assert plain(get(put(group), rows=[2])) == plain([group[2]])
    repeated = {"ids": torch.arange(4), "inputs": np.repeat(np.array(shared), 2)}
    assert plain(get(put(repeated), rows=[3, 1])["inputs"].tolist()) == plain(shared[::-1])


def test_a_batch_whose_rows_cannot_be_told_is_refused():
    for value, words in (
        ([torch.ones(4), torch.ones(4)], "samples or columns"),
        ({"stop": [1, 2], "prompts": list("abc")}, r"lengths \[2, 3\]"),
    ):
        pytest.raises(InvalidInputError, get, put(value), rows=[0]).match(words)


def test_rows_are_taken_of_plain_values_and_may_be_none():
    matrix = torch.arange(12).view(4, 3)
    assert get(put(matrix), rows=[3]).tolist() == [[9, 10, 11]]
    assert plain(get(put([matrix, matrix[:, 0]]), rows=[1])) == plain([matrix[1:2], matrix[1:2, 0]])
    assert get(put([{"row": row} for row in matrix]), rows=[2])[0]["row"].tolist() == [6, 7, 8]
    texts = get(put({"stop": [0, 1], "uid": np.array(list("abc"))}), rows=[2])
    assert plain(texts) == plain({"stop": [0, 1], "uid": np.array(["c"])})
    none = get(put(rollouts([1, 2, 3])), rows=[])
    assert (len(none.batch), none.extra["texts"], none.batch["tokens"].size(0)) == (0, [], 0)


@pytest.mark.parametrize(
    ("extra", "rows", "words"),
    [
        (None, [3], "'a' has 3 rows, and so no row 3"),
        (None, [-1], "no row -1"),
        (None, torch.tensor([True, False, True]), "mask"),
        (None, [0.5], "list of numbers"),
        (torch.ones(4), [0], "'extra' has 4 rows, but 'a' has 3"),
        (np.array(["x"]), [0], r"value\['extra'\] has 1 rows"),
        ([torch.ones(3)], [0], r"value\['extra'\] has 1 rows"),
    ],
)
def test_rows_that_cannot_be_taken_are_refused_by_the_field(extra, rows, words):
    with pytest.raises(InvalidInputError, match=words):
        get(put({"a": torch.ones(3), "extra": extra}), rows=rows)


def test_what_a_ragged_column_cannot_do_is_refused():
    value = {"tokens": jagged(tokens([1, 2]))}
    pytest.raises(InvalidInputError, get, put(value), into=value).match(r"\['tokens'\] is ragged")
    pytest.raises(InvalidInputError, get, put(value), library="numpy").match("ragged")
    pytest.raises(InvalidInputError, get, [put(value)], rows=[0]).match("one handle")


def test_other_languages_find_columns_by_their_paths():
    handle = Handle(put(rollouts([1, 2, 3])).to_json())
    names = {"batch.tokens:values", "batch.tokens:offsets", "batch.inner.values", "extra.listed[2]"}
    assert names <= get(handle).keys()


def test_many_handles_give_their_values_in_order():
    values = [{"tokens": row, "text": "x"} for row in tokens(range(300), 40)]
    values += [torch.ones(MIB), rollouts([1, 2, 3]), [np.arange(3)]]
    handles = list(map(sent, values))
    assert plain(get(handles)) == plain(values) and get([]) == []
    handles[200].release()
    pytest.raises(ExpiredError, get, handles)


def test_a_saved_state_dict_loads_in_transformers(tmp_path):
    import safetensors
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 128}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes))
    model.config.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    with put(model.state_dict()) as handle:
        command = [sys.executable, "-m", "ray_ascend", "store", "get", handle.to_json(), "-o", file]
        subprocess.run(command, check=True)
    # Releases before 5 refuse any other metadata.
    assert safetensors.safe_open(file, "pt").metadata()["format"] == "pt"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert plain(dict(loaded.state_dict())) == plain(dict(model.state_dict()))
