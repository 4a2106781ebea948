"""Operations that update tensors in place and have no gradients: their eager path, and their operator for tracing."""

import importlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.operation import Fields


class InPlace(NamedTuple):
    """A function of fields, tensors first, of which the first is never None. The last field is `backend`."""

    name: str
    schema: str  # Of the fields. What is written is marked, as in "Tensor(a!) state".
    problem: Callable[..., Any]  # From the fields.
    check: Callable[[Any], Any]  # Returns the problem to run, and refuses gradients.
    check_values: Callable[[Any], None]  # Of indices. Kernels do this themselves.
    limit: Callable[[Any, str], str | None]  # Why the back end's kernel declines the problem, or None.
    is_empty: Callable[[Any], bool]  # Whether there is nothing to launch.
    run_torch: Callable[[Any], object]
    # A back end's function from a problem and a `Gpu` to launches, as "module:name". For "triton" it returns the one
    # launch to run, and after it any that another size would choose.
    planners: Mapping[str, str]
    fields: Callable[[Any], Fields] = tuple  # From a problem.
    like: int | None = None  # The result is the field `out`, or if that is None, a new tensor like this field.


def _with_result(like: int | None, place: int, fields: Fields) -> tuple[Fields, Any]:
    if like is None:
        return fields, None
    out = fields[like].new_empty(fields[like].shape) if fields[place] is None else fields[place]
    return (*fields[:place], out, *fields[place + 1 :]), out


def _plan_and_run(operation: InPlace, place: int, tensors: Fields, options: Fields) -> Any:
    fields = operation.fields(operation.check(operation.problem(*tensors, *options)))
    fields, out = _with_result(operation.like, place, fields)
    problem, device = operation.problem(*fields), tensors[0].device
    limits = {name: lambda problem, name=name: operation.limit(problem, name) for name in operation.planners}
    backend = dispatch.choose(limits | {"torch": lambda problem: None}, problem, device, options[-1])
    if backend == "torch" or operation.is_empty(problem):
        operation.check_values(problem)
        with torch.autocast(device.type, enabled=False):
            operation.run_torch(problem)
        return out
    module, name = operation.planners[backend].split(":")
    launches = getattr(importlib.import_module(module), name)(problem, describe_gpu(device))
    if backend == "triton" and len(launches) > 1:
        with ThreadPoolExecutor() as threads:
            [*threads.map(methodcaller("starter", device), launches)]
        del launches[1:]
    replay.run_and_record(
        launches, tensors, (operation.name, options), (out,), partial(operation.check_values, problem)
    )
    return out


def register(operation: InPlace) -> Callable[[Fields, Fields], Any]:
    """Returns the function from the tensors and the other fields to the result, if there is one."""
    kinds, names = zip(*(field.split() for field in operation.schema.split(", ")), strict=True)
    written = [number for number, kind in enumerate(kinds) if "!" in kind]
    count, name, like = operation.schema.count("Tensor"), operation.name, operation.like
    place = -1 if like is None else names.index("out")

    def run(tensors: Fields, options: Fields) -> Any:
        results = replay.replay(tensors, (name, options))
        return results[0] if results else _plan_and_run(operation, place, tensors, options)

    @torch.library.custom_op(
        f"deltaflux::{name}", mutates_args=[names[number] for number in written], schema=f"({operation.schema}) -> ()"
    )
    def operator(*fields: Any) -> None:
        run(fields[:count], fields[count:])

    def call(tensors: Fields, options: Fields) -> Any:
        if dispatch.is_traced(tensors[0]) or dispatch.needs_gradients(tensors):
            problem = operation.check(operation.problem(*tensors, *options))
            fields, out = _with_result(like, place, operation.fields(problem))
            operator(*fields)
            return out
        out = run(tensors, options)
        # Autograd cannot see a kernel's writes, and must not use what it saved before.
        increment_version([tensors[number] for number in written if tensors[number] is not None])
        return out

    return call


def refuse_gradients(what: str, tensors: Fields, advice: str = "") -> None:
    if dispatch.needs_gradients(tensors):
        raise ValueError(f"{what} has no gradients, but an input requires them: call it under torch.no_grad(){advice}")
