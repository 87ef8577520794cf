"""Calls between Python and Rust actors, with tensors. `docs/formats.md` leads to their form.

An argument's tensors are kept by the caller until the call has ended. A result's are left in the
store for a while, and the holder of its ref adopts them, so that they are freed with the ref.
"""

import contextlib
import dataclasses
import functools
import inspect
import io
import json
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar, cast

from . import _core, _nested, _rust_program, _tensors, _transfer
from ._lending import ON_NPU, OTHER
from ._objects import handle_text
from ._store import with_client
from .errors import Error, InvalidInputError

Method = TypeVar("Method", bound=Callable[..., Any])

_WITH_TENSORS = "ray-ascend/1"
# Goes ahead of a call's arguments, to tell Rust that the caller knows that form.
_CALL = "ray-ascend/1 call"
# How long a result waits for Rust to adopt it.
_HANDOVER_SECONDS = 120

# Ray's own thread reports results, and must not wait for the store.
_adopter = ThreadPoolExecutor(1, "ray-ascend-adopt")


class RustRef:
    """The future result of a Rust method. Get it, or pass it to another Rust method.

    Its tensors stay in the store until it is gone and every call that took it has ended.
    """

    def __init__(self, ref: Any, arguments: list[Any]) -> None:
        self.object_ref = ref
        self._owners: list[_core.Owner | None] = []
        finish = functools.partial(_finish, self._owners, arguments)
        ref.future().add_done_callback(lambda result: _adopter.submit(finish, result))

    def get(self, timeout: float | None = None) -> Any:
        """Waits for the value. Rust's `Tensors` are a dict, as is a struct."""
        import ray

        return _decode(ray.get(self.object_ref, timeout=timeout))

    def __reduce__(self) -> Any:
        raise InvalidInputError("a RustRef can be passed only to a Rust method. Pass its `get()`")


class RustActor:
    """Starts an actor of a Rust type. Its methods are called as Ray's: `actor.name.remote(...)`.

    `program` is the path of the Rust program that has the type, which must be the same on each node
    that the actor may run on. Leave it out only in a job that has `Ray::python_job_config`.
    `options` are those of Ray's `.options(...)`.
    """

    def __init__(self, name: str, *arguments: Any, program: Any = None, **options: Any) -> None:
        import ray

        if program is not None:
            options = _rust_program.with_launch(options, program)
        elif not ray.get_runtime_context().worker.load_code_from_local:
            raise InvalidInputError(f"no program is known to have {name}. Give `program=PATH`")
        with contextlib.redirect_stdout(io.StringIO()):  # Ray prints a line for debugging.
            rust_class = ray.cross_language.cpp_actor_class(f"{name}::new", name)
        self._kept: list[Any] = []  # For a restart too.
        encoded = _arguments(arguments, self._kept, is_kept_long=True)
        with _rust_program.calls_allowed():
            self._handle = rust_class.options(**options).remote(*encoded)
            if any(self._kept):  # Even if this object goes before the constructor has run.
                RustRef(self._handle.__ray_ready__.remote(), list(self._kept))

    @classmethod
    def named(cls, name: str) -> "RustActor":
        """The Rust actor of this name in the job's namespace."""
        import ray

        actor = cls.__new__(cls)
        actor._handle = ray.get_actor(name)
        return actor

    def kill(self) -> None:
        """Ends the actor."""
        import ray

        ray.kill(self._handle)

    def __getattr__(self, name: str) -> "_RustMethod":
        if name.startswith("_"):
            raise AttributeError(name)
        return _RustMethod(self._handle, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"_handle": self._handle}


@dataclasses.dataclass(frozen=True)
class _RustMethod:
    actor: Any
    name: str

    def remote(self, *arguments: Any) -> RustRef:
        kept: list[Any] = []
        encoded = _arguments(arguments, kept)
        with _rust_program.calls_allowed():
            return RustRef(getattr(self.actor, self.name).remote(*encoded), kept)


def rust_callable(method: Method) -> Method:
    """Lets a method of a Python actor take tensors from Rust, and return tensors to it.

    Only Rust can read what the method then returns. Give Python callers a method of their own.
    """

    def reply(value: Any) -> Any:
        encoded, owner = _encode(value, "result", is_kept_long=True)
        if owner is not None:
            owner.detach(_HANDOVER_SECONDS)
        return encoded

    @functools.wraps(method)
    def plain(*arguments: Any, **keywords: Any) -> Any:
        return reply(method(*map(_decode, arguments), **keywords))

    @functools.wraps(method)
    async def asynchronous(*arguments: Any, **keywords: Any) -> Any:
        return reply(await method(*map(_decode, arguments), **keywords))

    return cast(Method, asynchronous if inspect.iscoroutinefunction(method) else plain)


def _arguments(
    arguments: tuple[Any, ...], kept: list[Any], *, is_kept_long: bool = False
) -> list[Any]:
    """Adds to `kept` what must outlast the call."""
    import ray

    encoded = [_CALL]
    for index, argument in enumerate(arguments):
        path = f"arguments[{index}]"
        if isinstance(argument, RustRef):
            value, keeper = argument.object_ref, cast(Any, argument)
        elif isinstance(argument, ray.ObjectRef):
            # Rust can't read what Python has pickled, or take part in Ray's direct transport.
            value, keeper = _encode(ray.get(argument), path, is_kept_long)
        else:
            value, keeper = _encode(argument, path, is_kept_long)
        encoded.append(value)
        kept.append(keeper)
    return encoded


def _finish(owners: list[Any], arguments: list[Any], result: "Future[Any]") -> None:
    arguments.clear()
    if result.cancelled() or result.exception() or (stored := _stored(result.result())) is None:
        return
    try:
        owners += with_client(lambda client: client.adopt([handle_text(stored["handle"])]))
    except Error as error:
        logging.getLogger("ray_ascend").warning("a result lasts only ten minutes: %s", error)


def _encode(value: Any, path: str, is_kept_long: bool) -> tuple[Any, _core.Owner | None]:
    outline, tensors, paths = _nested.take_apart(value, path)
    if not tensors:
        if _has_tensors(outline):
            raise InvalidInputError(
                f"{path} starts with {_WITH_TENSORS!r}, which marks tensors. Put it in a dict"
            )
        return outline, None
    is_flat = _tensors.has_names(outline) and all(map(_nested.is_mark, outline.values()))
    try:
        owner, kinds = _transfer.store(
            list(outline) if is_flat else None, tensors, through_host=is_kept_long
        )
    except InvalidInputError:
        _transfer.blame(tensors, paths)
        raise
    on_npu = [kind == ON_NPU for kind in kinds]
    places = "Npu" if all(on_npu) else {"Mixed": on_npu} if any(on_npu) else "Cpu"
    stored = {"handle": json.loads(owner.handle), "is_shared": False, "sent_from": places}
    return [_WITH_TENSORS, {"Stored": stored}, outline], owner


def _has_tensors(value: Any) -> bool:
    is_triple = type(value) is list and len(value) == 3 and type(value[0]) is str
    return is_triple and value[0] == _WITH_TENSORS


def _stored(value: Any) -> Any:
    return value[1]["Stored"] if _has_tensors(value) else None


def _decode(value: Any) -> Any:
    if (stored := _stored(value)) is None:
        return value
    places = stored["sent_from"]
    on_npu = places["Mixed"] if isinstance(places, dict) else [places == "Npu"]
    kinds = "".join(ON_NPU if is_on_npu else OTHER for is_on_npu in on_npu)
    names, tensors = _transfer.fetch(handle_text(stored["handle"]), kinds=kinds)
    if value[2] is None:
        return dict(zip(names, tensors, strict=True))
    return _nested.put_together(value[2], tensors)
