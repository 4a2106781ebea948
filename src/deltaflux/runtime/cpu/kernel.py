"""Compile a Numba function into a kernel, keep it on disk, and run its tasks on PyTorch's threads.

A kernel is a `jit` function `task(call, index, workspace)`. `call` has the fields of a named tuple of `View`, `int`
and `float`; `index` counts the tasks, which threads take in order; `workspace` is the thread's own `Rows`. Strides,
sizes and dtypes are all in `call`, so a kernel is compiled once for a machine.
"""

import ctypes
import hashlib
import mmap
import platform
import struct
import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from deltaflux.runtime.cpu.vectors import INT32, INT64, LANES, OPTIONS, Value, call_llvm, machine, primitive, rows_at
from deltaflux.runtime.cpu.views import View
from deltaflux.runtime.dispatch import cpu_threads

_HEADER = ("next", "tasks", "workspace", "workspace_bytes")
_THREAD_WORK = 50_000
"""The multiply-adds that make waking another thread worthwhile."""
_HUGE_PAGE = 2**21
_KEPT_BYTES = 2**21

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
# `at::parallel_for` in PyTorch's stable C interface. A pool of our own would compete with PyTorch's, which spins.
_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


class Launch(NamedTuple):
    """What `runtime.replay` takes. `start` gets each run's `arguments`, and must not keep a tensor of its own."""

    start: Callable[[Sequence[Any]], None]
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...] = ()
    scratch: tuple[Tensor, ...] = ()

    def starter(self, device: torch.device) -> Callable[[Sequence[Any]], None]:
        return self.start


def threads_for(work: int) -> int:
    """How many threads to use now for this many multiply-adds."""
    return min(cpu_threads(), 1 + work // _THREAD_WORK)


def use_huge_pages(*tensors: Tensor | None) -> None:
    """Ask Linux for huge pages under new dense tensors, as NumPy does: faulting in small ones can rival a kernel."""
    for x in tensors:
        if x is not None and x.nbytes >= 2 * _HUGE_PAGE and _libc:
            skipped = -x.data_ptr() % mmap.PAGESIZE
            start, size = ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped)
            _libc.madvise(start, size, mmap.MADV_HUGEPAGE)


def _new_memory(size: int) -> Tensor:
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    use_huge_pages(memory)
    return memory


class _Kept(threading.local):
    """Each Python thread keeps one small workspace: allocating takes a tenth of a decode step."""

    def __init__(self) -> None:
        self.memory = _new_memory(_KEPT_BYTES)


_kept = _Kept()


@primitive(types.int32, types.int32, types.int32)
def _set_float_mode(builder: Any, kept: Value, added: Value) -> Value:
    """Change bits of the x86 control register and return its old value. Other processors take denormals at speed."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return INT32(0)
    register = cgutils.alloca_once(builder, INT32)
    pointer = builder.bitcast(register, ir.IntType(8).as_pointer())
    call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
    old = builder.load(register)
    builder.store(builder.or_(builder.and_(old, kept), added), register)
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
    return old


@numba.extending.intrinsic
def _take_task(typing: Any, header: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> Value:
        return builder.atomic_rmw("add", builder.bitcast(values[0], INT64.as_pointer()), INT64(1), "monotonic")

    return types.int64(header), emit


_task: Any = None  # Each kernel's copy of `_work` has its own.


def _work(thread: int, _: int, header: Any) -> None:
    mode = _set_float_mode(-1, 0x8040)  # Flush denormals to zero.
    workspace = rows_at(header.workspace + thread * header.workspace_bytes)
    index = _take_task(header)
    while index < header.tasks:
        _task(header.call, index, workspace)
        index = _take_task(header)
    _set_float_mode(0, mode)


def _record(fields: Any) -> np.dtype[Any]:
    scalars: dict[Any, Any] = {int: np.int64, float: np.float64}
    return np.dtype([(name, scalars.get(kind) or _record(kind)) for name, kind in fields.__annotations__.items()], True)


def _leaves(call: Any) -> Iterator[tuple[str, Any, Any]]:
    for (name, kind), value in zip(type(call).__annotations__.items(), call, strict=True):
        yield from [(name, kind, value)] if kind in (View, int, float) else _leaves(value)


def _sources(file: str) -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(file).parent.glob("*.py")))


_RUNTIME = _sources(__file__)


class Kernel:
    """`fields` is the class of the task's `call`. The first run compiles the task, or loads it from disk.

    The task may call only functions from its own folder and from this one: edits elsewhere go unnoticed.
    """

    def __init__(self, task: Any, fields: Any) -> None:
        self._task, self._lock = task, threading.Lock()
        self._record = np.dtype([*[(name, np.int64) for name in _HEADER], ("call", _record(fields))], align=True)
        self._compiled: Any = None
        # Numba notices edits only in the file of the function that it caches, so the name covers the other files.
        # It covers the processor too, so that unlike machines that share a disk never write the same file.
        stamp = _RUNTIME + _sources(task.__code__.co_filename) + repr(machine()).encode()
        self._name = f"{task.__name__}_{hashlib.sha256(stamp).hexdigest()[:16]}"

    def _compile(self) -> Any:
        work = FunctionType(_work.__code__, globals() | {"_task": self._task})
        work.__qualname__ = self._name
        signature = types.void(types.int64, types.int64, numba.from_dtype(self._record))
        try:
            return numba.cfunc(signature, cache=True, **OPTIONS)(work)
        except (RuntimeError, OSError):  # No folder can be written, not even the user's cache.
            return numba.cfunc(signature, **OPTIONS)(work)

    def bind(self, call: Any) -> Callable[..., None]:
        """A function `run(tensors, tasks, threads, workspace, **integers)` for calls with the layouts of this one.

        It takes a tensor or None for each `View` in order, the vectors of workspace that a thread needs, and new
        values for any integer fields.
        """
        with self._lock:
            self._compiled = self._compiled or self._compile()
        entry, template, places, views = self._compiled.address, array("q", [0] * len(_HEADER)), {}, []
        for name, kind, value in _leaves(call):
            places[name] = len(template)
            views += [len(template)] if kind is View else []
            template.frombytes(struct.pack("6q", *value) if kind is View else struct.pack("qd"[kind is float], value))

        def run(tensors: Sequence[Tensor | None], tasks: int, threads: int, workspace: int, **integers: int) -> None:
            words, threads = template[:], min(threads, tasks)
            for place, x in zip(views, tensors, strict=False):
                if x is not None:
                    words[place] = x.data_ptr()
            for name, value in integers.items():
                words[places[name]] = value
            size = 4 * LANES * workspace
            memory = _kept.memory if threads * size <= _KEPT_BYTES else _new_memory(threads * size)
            words[1], words[2], words[3] = tasks, memory.data_ptr(), size
            if _parallel_for(0, threads, 1, entry, words.buffer_info()[0]):
                raise RuntimeError("PyTorch could not run a kernel on its threads")

        return run

    def launch(self, call: Any, tensors: tuple[Tensor | None, ...], tasks: int, work: int, workspace: int) -> Launch:
        """For a call whose tasks depend on layouts alone. `work` is about its number of multiply-adds."""
        run = self.bind(call)
        return Launch(lambda given: run(given, tasks, threads_for(work), workspace), tensors)
