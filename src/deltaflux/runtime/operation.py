"""Join an operation's back ends to autograd, `torch.compile` and export.

A traced call becomes one opaque operator of `torch.library`, so its graph does not depend on lengths. An eager call
skips the operator, which costs more than a short kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux.runtime.dispatch import is_traced, needs_gradients

Fields = tuple[Any, ...]
Results = Sequence[Tensor | None]

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_TRANSFORMS = (
    torch._C.DispatchKeySet(torch.DispatchKey.FuncTorchDynamicLayerFrontMode)
    .add(torch._C.DispatchKey.FuncTorchDynamicLayerBackMode)
    .add(torch._C.DispatchKey.FuncTorchGradWrapper)
)


@dataclass(frozen=True)
class Operation:
    """A function of a problem: a named tuple of the public arguments, tensors first, of which the first is never None.

    A problem's `new_outputs()` allocates its results, which are dense. Those that the call does not ask for are None.
    """

    name: str
    schema: str  # Of the fields, as in "Tensor x, Tensor? bias, str? backend".
    results: int
    problem: Callable[..., Any]
    check: Callable[[Any], Any]  # Returns the problem to run.
    uses_kernel: Callable[[Any], bool]
    run: Callable[[Fields, Fields], Results]  # From unchecked tensors and options, with no gradients.
    run_torch: Callable[[Any], Results]  # In differentiable PyTorch operations.
    # From a problem that uses a kernel, what was saved and its results' gradients, to a dense gradient for each
    # floating-point tensor. Without it, the gradients come from `run_torch`.
    run_backward: Callable[[Any, Sequence[Tensor], Results], Sequence[Tensor]] | None = None
    # For a backward pass that needs more than the inputs: allocate those tensors, and run while filling them.
    new_saved: Callable[[Any], Sequence[Tensor]] | None = None
    run_saving: Callable[[Any], tuple[Results, Sequence[Tensor]]] | None = None
    axes: str = ""  # Along which DTensors may be sharded, as `dtensors` explains.

    @property
    def tensors(self) -> int:
        return self.schema.count("Tensor")


def _differentiable(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _recompute(operation: Operation, fields: Fields, gradients: Results) -> list[Tensor]:
    """`run_backward` by running the `torch` back end again. It works where autograd is off, and is differentiable."""

    def forward(*given: Tensor) -> list[Tensor]:
        remaining = iter(given)
        results = operation.run_torch(
            operation.problem(*[next(remaining) if _differentiable(x) else x for x in fields])
        )
        return [x for x, gradient in zip(results, gradients, strict=True) if x is not None and gradient is not None]

    # A dispatch mode, such as PyTorch's FLOP counter, calls an operator with `torch.func` switched off.
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded - _TRANSFORMS):
        pullback: Any = torch.func.vjp(forward, *filter(_differentiable, fields))[1]
        computed = pullback([x for x in gradients if x is not None])
    return [x.clone(memory_format=torch.contiguous_format) for x in computed]


def _backward(operation: Operation, fields: Fields, saved: Sequence[Tensor], gradients: Results) -> Sequence[Tensor]:
    problem = operation.problem(*fields)
    if operation.run_backward is None or not operation.uses_kernel(problem):
        return _recompute(operation, fields, gradients)
    if operation.run_saving is not None and not saved and operation.new_saved and operation.new_saved(problem):
        _, saved = operation.run_saving(problem)  # The call was exported without gradients.
    return operation.run_backward(problem, saved, gradients)


def _per_field(fields: Fields, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if _differentiable(x) else None for x in fields]


def gradients_by_name(
    operation: Operation, problem: Any, saved: Sequence[Tensor], gradients: Results
) -> dict[str, Any]:
    """The backward pass outside autograd: for each tensor field of a checked problem, a new gradient or None."""
    computed = _per_field(problem[: operation.tensors], _backward(operation, problem, saved, gradients))
    return dict(zip(problem._fields, computed, strict=False))


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, problem: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
        ctx.operation, ctx.options = operation, problem[len(tensors) :]
        results, saved = (
            operation.run_saving(problem) if operation.run_saving else (operation.run(tensors, ctx.options), ())
        )
        ctx.save_for_backward(*tensors, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        operation, tensors = ctx.operation, ctx.saved_tensors
        inputs, saved = tensors[: operation.tensors], tensors[operation.tensors :]
        if all(x is None for x in gradients):
            return (None,) * (2 + len(inputs))
        fields = (*inputs, *ctx.options)
        if torch.is_grad_enabled():  # A second derivative is wanted.
            return None, None, *_per_field(inputs, _recompute(operation, fields, gradients))
        return None, None, *_per_field(inputs, _backward(operation, fields, saved, gradients))


def _as_tensors(results: Results, first: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return tuple(first.new_empty(0) if x is None else x for x in results)


def _like(results: Results, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return tuple([None if x is None else tensor for x, tensor in zip(results, tensors, strict=True)])


def _define(name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(f"deltaflux::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(shapes)
    return operator


def _define_operators(operation: Operation) -> tuple[Any, Any]:
    """The operator for calls without gradients, and the one for calls with them. Both can be differentiated."""
    name, schema, count, tensors = operation.name, operation.schema, operation.results, operation.tensors

    def run(*fields: Any) -> Any:
        with torch.no_grad():
            results = _as_tensors(operation.run(fields[:tensors], fields[tensors:]), fields[0])
        return results if count > 1 else results[0]

    def shapes(*fields: Any) -> Any:
        results = _as_tensors(operation.problem(*fields).new_outputs(), fields[0])
        return results if count > 1 else results[0]

    def run_backward(gradients: list[Tensor], saved: list[Tensor], *fields: Any) -> list[Tensor]:
        return [*_backward(operation, fields, saved, _like(operation.problem(*fields).new_outputs(), gradients))]

    def backward_shapes(gradients: list[Tensor], saved: list[Tensor], *fields: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in fields if _differentiable(x)]

    def save(ctx: Any, inputs: Fields, output: Any) -> None:
        saved = output[count:] if isinstance(output, list) else []
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*inputs[:tensors], *saved)
        ctx.options = inputs[tensors:]

    def differentiate(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        given = gradients[0][:count] if isinstance(gradients[0], list) else [*gradients]
        stored = ctx.saved_tensors
        fields = (*stored[:tensors], *ctx.options)
        return tuple(_per_field(fields, backward(given, [*stored[tensors:]], *fields)))

    backward_schema = f"(Tensor[] gradients, Tensor[] saved, {schema}) -> Tensor[]"
    backward = _define(f"{name}_backward", backward_schema, run_backward, backward_shapes)
    returns = f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor"
    plain = saving = _define(name, f"({schema}) -> {returns}", run, shapes)
    plain.register_autograd(differentiate, setup_context=save)
    if (run_saving := operation.run_saving) and (new_saved := operation.new_saved):

        def joined(results: Results, saved: Sequence[Tensor], first: Tensor) -> list[Tensor]:
            return [*_as_tensors(results, first), *saved]

        def saving_shapes(*fields: Any) -> list[Tensor]:
            problem = operation.problem(*fields)
            return joined(problem.new_outputs(), new_saved(problem), fields[0])

        def run_and_save(*fields: Any) -> list[Tensor]:
            with torch.no_grad():
                return joined(*run_saving(operation.problem(*fields)), fields[0])

        saving = _define(f"{name}_saving", f"({schema}) -> Tensor[]", run_and_save, saving_shapes)
        saving.register_autograd(differentiate, setup_context=save)
    return plain, saving


def _call(operation: Operation, plain: Any, saving: Any, tensors: Fields, options: Fields) -> Any:
    traced, gradients = is_traced(tensors[0]), needs_gradients(tensors)
    if (traced or not _PLAIN.issuperset(map(type, tensors))) and any([hasattr(x, "device_mesh") for x in tensors]):
        from deltaflux.runtime.dtensors import call_locally

        return call_locally(operation, partial(_call, operation, plain, saving), tensors, options)
    if not traced and not gradients:
        return operation.run(tensors, options)
    problem = operation.check(operation.problem(*tensors, *options))
    if traced:
        results = (saving if gradients else plain)(*problem[: len(tensors) + len(options)])
        return _like(problem.new_outputs(), [results] if isinstance(results, Tensor) else results[: operation.results])
    if not operation.uses_kernel(problem):
        return operation.run_torch(problem)
    return _Eager.apply(operation, problem, *problem[: len(tensors)])


def register(operation: Operation) -> Callable[[Fields, Fields], Any]:
    """Returns the function from a problem's tensors and its other fields to the tuple of its results."""
    return partial(_call, operation, *_define_operators(operation))
