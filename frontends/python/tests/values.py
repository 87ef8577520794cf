"""Values of many types, and a way to compare them. The golden handles name these classes."""

import collections
import dataclasses
import enum
import os
import sys
import types
from collections.abc import Mapping

import numpy as np
import torch

from support import describe

sys.path.append(os.environ["TESTS_TENSORDICT"])
import tensordict  # noqa: E402

Pair = collections.namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "TRAIN EVAL")


@dataclasses.dataclass(frozen=True)
class Rollout:
    step: float
    pair: Pair
    named: dict


@dataclasses.dataclass(slots=True)
class Slotted:
    tokens: torch.Tensor
    tags: list


@dataclasses.dataclass
class Sample:
    tokens: torch.Tensor


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Wrapper(Plain):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class Dotted(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Sourced(collections.OrderedDict):
    def __init__(self, source, **fields):
        super().__init__(fields)
        self.source = source


class Buckets(collections.defaultdict):
    def __init__(self, label):
        super().__init__(list)
        self.label = label


class Steps(list):
    pass


class Spread(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Tagged(torch.Tensor):
    pass


class Measured(np.ndarray):
    pass


@tensordict.tensorclass
class Episode:
    rewards: torch.Tensor
    prompt: str


def with_attributes(value, **attributes):
    vars(value).update(attributes)
    return value


def batch(n):
    texts = tensordict.NonTensorStack(*(tensordict.NonTensorData(f"{n} {i}") for i in range(2)))
    entries = {"ids": torch.arange(6).view(2, 3) + n, "more": {"mask": torch.full((2, 1), n)}}
    made = tensordict.TensorDict(entries, batch_size=[2], names=["sample"], device="cpu")
    made["prompt"], made["more", "step"] = texts, tensordict.NonTensorData(n, batch_size=[2])
    return made


def containers(n):
    """One value of each sort. Each `n` gives the same forms, with other contents."""
    from transformers import BatchEncoding
    from transformers.modeling_outputs import CausalLMOutput

    def one():
        return torch.arange(3.0) + n

    torch.manual_seed(n)
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    module[0].bias.requires_grad_(False).is_sharded = True
    buckets, cyclic, shared = Buckets(f"label {n}"), {"tensor": one(), "n": n}, [one()]
    buckets["a"].append(one())
    cyclic["self"] = [cyclic]
    consolidated = tensordict.TensorDict({"a": one()}, [3]).consolidate()
    return {
        "state dict": with_attributes(module.state_dict(), note=[n]),
        "state dict with a hidden tensor": with_attributes(module.state_dict(), hidden=one()),
        "module": module,
        "defaultdict": collections.defaultdict(list, a=one()),
        "Counter": {"counts": with_attributes(collections.Counter(a=n), note=n), "t": one()},
        "Dotted": Dotted(a=one(), n=n),
        "OwnDict": OwnDict(a=one(), n=n),
        "Sourced": Sourced(f"source {n}", a=one()),
        "Buckets": buckets,
        "Steps": with_attributes(Steps([one(), n]), note=n),
        "tuples": [Spread(one(), n), Pair(one(), n), (one(), (n,)), one().topk(2), torch.Size([n])],
        "UserDict": collections.UserDict(a=one()),
        "BatchEncoding": BatchEncoding({"input_ids": one(), "text": [str(n)]}),
        "ModelOutput": CausalLMOutput(logits=one(), hidden_states=(one(), one())),
        "deque": collections.deque([one(), n], maxlen=5),
        "sets": {"t": one(), "set": {n}, "frozen": frozenset({n}), "bytes": bytearray([n])},
        "frozen dataclass": Rollout(n, Pair(one(), str(n)), {"phase": Phase(n % 2 + 1)}),
        "extra attributes": with_attributes(Sample(one()), extra=one(), n=n),
        "slots": Slotted(one(), [n]),
        "namespace": types.SimpleNamespace(a=one(), **{f"only in {n}": n}),
        "object": Plain(inner=Plain(a=one(), n=n)),
        "wrapper": Wrapper(inner=Plain(a=one(), n=n)),
        "like a mark": {"t": one(), "mark": {"$tensor": 0}, "other": {"$tensor": str(n)}},
        "cyclic": cyclic,
        "shared": {"a": shared, "b": shared, "c": shared[0]},
        "twice in a list": shared * 2,
        "twice in a dict": {"a": shared[0], "b": shared[0]},
        "keys": {1: one(), (2, "x"): one(), None: n},
        "torch subclass": with_attributes(one().as_subclass(Tagged), tag=[n], scale=one()),
        "tensor with attributes": {"a": with_attributes(one(), tag=[n], scale=one())},
        "numpy subclass": {"a": with_attributes(np.full(3, n).view(Measured), unit=str(n))},
        "numpy scalars": [one(), np.float32(n), np.int8(n), np.str_(n), np.array(n)],
        "numpy columns": {
            "t": one(),
            "strings": np.array(["x", str(n)]),
            "objects": np.array(["x", {"n": n}], dtype=object),
            "dates": np.array([n], "datetime64[s]"),
            "records": np.array([(n, 2.0)], "i4,f4"),
        },
        "TensorDict": batch(n),
        "locked TensorDict": {"batch": batch(n).lock_()},
        "consolidated TensorDict": consolidated,
        "stack of TensorDicts": tensordict.lazy_stack([batch(n), batch(n + 1)]),
        "tensorclass": Episode(one(), f"prompt {n}", batch_size=[3]),
    }


def first_release():
    """What `golden/marked_handles.json` has pickled handles of."""
    one = torch.arange(3.0)
    return {
        "state dict": {"a": one, "b": np.arange(2)},
        "list": [one, one + 1],
        "tensor": one,
        "nested": {"step": 7, "tags": {"x"}, 3: [one, (np.arange(2), None)], "empty": ()},
        "classes": Rollout(0.5, Pair(one, "text"), {"slots": Slotted(one + 1, ["tag"])}),
    }


def outlined():
    """What `golden/outlined_handles.json` has pickled handles of."""
    values = containers(1)
    sorts = ("Sourced", "torch subclass", "cyclic", "tuples", "TensorDict")
    ordered = with_attributes(collections.OrderedDict(a=torch.ones(2)), _metadata={"": 1})
    return {"ordered": ordered, **{sort: values[sort] for sort in sorts}}


def portrait(value, seen=None):
    """Plain data that is equal for two values if their types, contents and sharing are."""
    seen, kind = {} if seen is None else seen, type(value)
    if isinstance(value, str | bytes | int | float | np.generic | type | enum.Enum | None):
        return kind, value
    if not isinstance(value, tuple):
        if id(value) in seen:
            return "the same as", seen[id(value)][0]
        seen[id(value)] = len(seen), value

    if tensordict.utils.is_non_tensor(value):
        return kind, value.batch_size, value.tolist()
    if isinstance(value, tensordict.LazyStackedTensorDict):
        return kind, portrait(value.tensordicts, seen)
    if tensordict.is_tensor_collection(value):
        entries = value._tensordict if tensordict.is_tensorclass(value) else value
        about = value.batch_size, value.names, value.device, value.is_locked
        return kind, about, portrait(dict(entries.items()), seen)

    contents = None
    if isinstance(value, torch.Tensor):
        contents = describe(value.as_subclass(torch.Tensor)), value.requires_grad
    elif isinstance(value, np.ndarray):
        contents = value.dtype, value.shape, value.tolist()
    elif isinstance(value, Mapping):
        contents = [(key, portrait(item, seen)) for key, item in value.items()]
    elif isinstance(value, list | tuple | collections.deque):
        contents = [portrait(item, seen) for item in value]
    elif isinstance(value, set | frozenset | bytearray):
        contents = sorted(value)
    names = {"maxlen", "default_factory", *getattr(kind, "__slots__", ())}.intersection(dir(kind))
    attributes = {name: getattr(value, name) for name in names}
    if kind.__dictoffset__:
        attributes = {"__dict__": value} if vars(value) is value else attributes | vars(value)
    return kind, contents, [(name, portrait(attributes[name], seen)) for name in sorted(attributes)]
