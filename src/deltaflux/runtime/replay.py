"""Remember a call's launches, to run them again on other tensors with the same layouts.

Validating and planning take longer than a short kernel, and a model makes the same call in every layer. Only
layouts are remembered: no tensor, and nothing that depends on a tensor's values.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch

_CAPACITY = 256
_describe = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class _Step(NamedTuple):
    start: Callable[[list[Any]], None]
    arguments: list[Any]
    # For each argument that holds a tensor: its place, the tensor's number, and how the kernel takes that tensor.
    tensors: list[tuple[int, int, Callable[[Tensor], Any]]]


class Recording(NamedTuple):
    """Tensors are numbered: the call's inputs first, and then the outputs that it allocates."""

    device: int  # Or -1 for the CPU.
    allocations: list[tuple[tuple[int, ...], torch.dtype]]
    steps: list[_Step]
    results: list[int | None]

    def run(self, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
        tensors = list(inputs)
        for shape, dtype in self.allocations:
            tensors.append(tensors[0].new_empty(*shape, dtype=dtype))
        self.enqueue(tensors)
        return tuple([None if number is None else tensors[number] for number in self.results])

    def enqueue(self, tensors: Sequence[Any]) -> None:
        with torch.cuda.device(self.device):
            for start, template, places in self.steps:
                arguments = template.copy()
                for place, number, take in places:
                    arguments[place] = take(tensors[number])
                start(arguments)


recordings: dict[Hashable, Recording] = {}


def find(inputs: Sequence[Any], options: tuple[Any, ...]) -> tuple[Hashable, Recording | None]:
    """A key made of everything that validating and planning look at, and the recording with that key."""
    try:
        layouts = [x if x is None else (_describe(x), x.stride(), x.data_ptr() & 15) for x in inputs]
        key = (*layouts, options, torch.is_grad_enabled(), forward_ad._current_level)
        return key, recordings.get(key)
    except (AttributeError, TypeError, RuntimeError):
        return None, None  # A bad argument, which validation will name, or a tensor with no storage.


def run_and_record(
    key: Hashable, launches: Sequence["Launch"], inputs: Sequence[Any], outputs: Sequence[Tensor | None]
) -> None:
    """Run launches, and remember them if they use only the call's inputs and outputs.

    An input that was copied for the kernel, or one passed twice, leaves the call unrecorded.
    """
    tensors = list(inputs)
    numbers = {id(x): number for number, x in enumerate(inputs) if x is not None}
    distinct = len(numbers) == sum(x is not None for x in inputs)

    def number_of(x: Tensor) -> int:
        if id(x) not in numbers:
            numbers[id(x)] = len(tensors)
            tensors.append(x)
        return numbers[id(x)]

    device = tensors[0].device
    results = [None if x is None else number_of(x) for x in outputs]
    allocations = [(tuple(x.shape), x.dtype) for x in tensors[len(inputs) :]]
    steps = []
    for launch in launches:
        arguments, places = [*launch.arguments, *launch.constants], []
        for place, tensor, take in launch.tensors():
            places.append((place, number_of(tensor), take))
            arguments[place] = None
        steps.append(_Step(launch.starter(device), arguments, places))
    recording = Recording(tensors[0].get_device(), allocations, steps, results)
    recording.enqueue(tensors)
    if key is not None and distinct and len(tensors) == len(inputs) + len(allocations):
        if len(recordings) >= _CAPACITY:
            recordings.clear()
        recordings[key] = recording
