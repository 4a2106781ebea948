"""Remember a call's launches, to run them again on other tensors with the same layouts.

Validating and planning take longer than a short kernel, and a model makes the same call in every layer. Only
layouts are remembered: no tensor, and nothing that depends on a tensor's values.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards  # What `torch.compile` checks its inputs with.

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch

_CAPACITY = 256
_PLAIN = {int, float, bool, str, tuple, type(None)}


class _Launches(NamedTuple):
    """Each launch picks its arguments from one list: the fixed values, then the tensors, then the descriptors."""

    device: int  # Or -1 for the CPU, in Triton's interpreter.
    descriptors: list[tuple[int, Callable[[Tensor], Any]]]  # The tensor's number, and what makes its descriptor.
    fixed: list[Any]
    steps: Sequence[tuple[Callable[[Sequence[Any]], None], Callable[[list[Any]], Any]]]  # Start, and pick.

    def enqueue(self, tensors: list[Tensor], addresses: list[int]) -> None:
        device, descriptors, fixed, steps = self
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.enqueue(tensors, addresses)
        values: list[Any] = [*fixed, *(addresses if device >= 0 else tensors)]
        if descriptors:
            torch._C._cuda_setDevice(device)  # Encoding one needs a context, which a new thread lacks until this.
        for number, describe in descriptors:
            values.append(describe(tensors[number]))
        for start, pick in steps:
            start(pick(values))


class _Recording(NamedTuple):
    """Tensors are numbered: the call's inputs that are not None, then the outputs that it allocates, then scratch."""

    same_layouts: Callable[..., bool]  # Type, dtype, device, shape, strides and requires_grad.
    alignments: list[int]
    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    launches: _Launches
    results: Callable[[list[Any]], Any]  # From the tensors and a last None.


recordings: dict[Hashable, _Recording] = {}


def _key(inputs: Sequence[Any], options: tuple[Any, ...]) -> Hashable:
    return inputs[0].shape, options, *map(type, inputs)


def replay(inputs: Sequence[Any], options: tuple[Any, ...]) -> Any:
    """Run a call's recording and return its results, or return None if it has none.

    `inputs` are its tensor arguments, of which any but the first may be None. `options` are all else that the launches
    depend on, and must tell operations apart. The caller has ruled out that gradients are needed.
    """
    try:
        same_layouts, alignments, allocations, launches, results = recordings[_key(inputs, options)]
    except (KeyError, AttributeError, TypeError):  # The last two come from a bad argument, which validation will name.
        return None
    tensors: list[Any] = [x for x in inputs if x is not None]
    if not same_layouts(*tensors):
        return None
    addresses = [*map(Tensor.data_ptr, tensors)]
    if [address & 15 for address in addresses] != alignments:
        return None
    for shape, dtype in allocations:
        tensors.append(tensors[0].new_empty(shape, dtype=dtype))
        addresses.append(tensors[-1].data_ptr())
    launches.enqueue(tensors, addresses)
    tensors.append(None)
    return results(tensors)


def _prepare(launches: Sequence["Launch"], tensors: list[Tensor]) -> _Launches:
    """Refer to each tensor by its number in `tensors`, adding those that are not there."""
    numbers = {id(x): number for number, x in enumerate(tensors)}
    fixed = [value for launch in launches for value in (*launch.arguments, *launch.constants)]
    order, descriptors, described = list(range(len(fixed))), [], []
    for place, value in enumerate(fixed):
        if type(value) not in _PLAIN:
            tensor = value if isinstance(value, Tensor) else value.base
            number = numbers.setdefault(id(tensor), len(tensors))
            if number == len(tensors):
                tensors.append(tensor)
            fixed[place], order[place] = None, len(fixed) + number
            if tensor is not value:
                descriptors.append((number, value.over(None).over))
                described.append(place)
    for count, place in enumerate(described):
        order[place] = len(fixed) + len(tensors) + count

    steps, device = [], tensors[0].device
    for launch in launches:
        size = len(launch.arguments) + len(launch.constants)
        steps.append((launch.starter(device), itemgetter(*order[:size])))
        del order[:size]
    return _Launches(tensors[0].get_device(), descriptors, fixed, steps)


def run_once(launches: Sequence["Launch"], first: Tensor) -> None:
    """Run launches on the device of `first`."""
    tensors = [first]
    _prepare(launches, tensors).enqueue(tensors, [x.data_ptr() for x in tensors])


def run_and_record(
    launches: Sequence["Launch"],
    inputs: Sequence[Any],
    options: tuple[Any, ...],
    outputs: Sequence[Tensor | None],
    check_indices: Callable[[], None] | None = None,
) -> None:
    """Run launches, and remember them if they use only the call's inputs, its outputs and their own scratch.

    An input that was copied for the kernel, or one passed twice, leaves the call unrecorded. So does one with
    offsets or slots in Triton's interpreter, which has no assertions: there `check_indices` runs before every call.
    """
    given = [x for x in inputs if x is not None]
    interpreted = given[0].is_cpu and any(hasattr(launch, "kernel") for launch in launches)
    if interpreted and check_indices is not None and not all(x.is_floating_point() for x in given):
        check_indices()
        return run_once(launches, given[0])
    numbers = {id(x): number for number, x in enumerate(given)}
    allocated = [x for x in outputs if x is not None and id(x) not in numbers]
    allocated += [x for launch in launches for x in launch.scratch]
    numbers |= {id(x): number for number, x in enumerate(allocated, len(given))}
    tensors = given + allocated
    prepared = _prepare(launches, tensors)
    addresses = [*map(Tensor.data_ptr, tensors)]
    prepared.enqueue(tensors, addresses)
    if len(tensors) == len(numbers):
        if len(recordings) >= _CAPACITY:
            recordings.clear()
        places = [numbers.get(id(x), -1) for x in outputs]
        recordings[_key(inputs, options)] = _Recording(
            TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
            [address & 15 for address in addresses[: len(given)]],
            [(tuple(x.shape), x.dtype) for x in allocated],
            prepared,
            itemgetter(*places) if len(places) > 1 else lambda tensors: (tensors[places[0]],),
        )
