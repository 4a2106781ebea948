"""Remember a call's launches, to run them again on other tensors with the same layouts.

Planning takes longer than a short kernel, and a model makes the same call in every layer.
Only layouts are remembered: no tensor, and nothing that depends on a tensor's values.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch

_CAPACITY = 256


class _Step(NamedTuple):
    start: Callable[..., None]
    arguments: list[Any]
    # For each argument that holds a tensor: its place, the tensor's number, and its descriptor if it has one.
    tensors: list[tuple[int, int, Any]]


class Recording(NamedTuple):
    device: int
    steps: list[_Step]

    def run(self, tensors: Sequence[Tensor | None]) -> None:
        """Enqueue every launch on the device's current stream."""
        with torch.cuda.device(self.device):
            for start, template, places in self.steps:
                arguments = template.copy()
                for place, number, descriptor in places:
                    arguments[place] = tensors[number] if descriptor is None else descriptor.over(tensors[number])
                start(*arguments)


recordings: dict[Hashable, Recording] = {}


def signature(tensors: Sequence[Tensor | None], options: tuple[Hashable, ...]) -> Hashable:
    """Everything about a call's inputs that planning may depend on."""
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16) for x in tensors]
    return *layouts, options


def run_and_record(key: Hashable, launches: Sequence["Launch"], tensors: Sequence[Tensor | None], device: int) -> None:
    """Run launches on a call's inputs and outputs, and remember them if that is all they use.

    An input that was copied for the kernel, or one passed twice, leaves the call unrecorded.
    """
    known = list(tensors)
    numbers = {id(x): number for number, x in enumerate(known) if x is not None}
    steps = []
    for launch in launches:
        arguments, places = [*launch.arguments, *launch.constants], []
        for place, argument in enumerate(launch.arguments):
            tensor = getattr(argument, "base", argument)
            if isinstance(tensor, Tensor):
                if id(tensor) not in numbers:
                    known.append(tensor)
                descriptor = None if tensor is argument else argument.over(None)
                places.append((place, numbers.get(id(tensor), len(known) - 1), descriptor))
                arguments[place] = None
        steps.append(_Step(launch.starter(device), arguments, places))
    recording = Recording(device, steps)
    recording.run(known)
    if len(numbers) == sum(x is not None for x in known):
        if len(recordings) >= _CAPACITY:
            recordings.clear()
        recordings[key] = recording
