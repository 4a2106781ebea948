"""Make Triton's interpreter several times quicker, with the same bits. test_interpreter.py guards these patches.

Most of its time goes on type rules. A built-in, such as `x + y` or `tl.load`, turns the types of its arguments into a
straight line of calls to the builder, which alone computes. That line is recorded once for each set of types.
"""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

Handle, Tensor, builder = interpreter.TensorHandle, tl.tensor, interpreter.interpreter_builder
_SEMANTIC = TritonSemantic(builder)
_PURE = ("get_", "create_make_range", "create_splat", "create_broadcast", "create_int_cast")


def _describe(x):
    """What the type rules see of a constant argument. Any other kind raises LookupError."""
    if type(x) is tl.constexpr:
        x = x.value
    if type(x) is int or x is None:
        return x
    if type(x) is slice:
        return x.start, x.stop, x.step
    if type(x) in (tuple, list, tl.tuple):
        return (type(x), *map(_describe, x))
    if isinstance(x, (bool, float, str, tl.dtype, tl.PropagateNan)):
        return repr(x)
    raise LookupError


def _with_handle(fields, handle):
    tensor = object.__new__(Tensor)
    tensor.__dict__ = fields.copy()
    tensor.handle = handle
    return tensor


class _Recorder:
    """Stands in for the builder, and keeps its calls on a list of values that starts with the arguments' handles."""

    def __init__(self, handles):
        self.values, self.varying, self.steps = [*handles], set(range(len(handles))), []
        self.inputs, self.complete = len(handles), True

    def _place(self, x):
        if type(x) is Handle:
            places = [place for place, value in enumerate(self.values) if value is x]
            self.complete &= len(places) == 1  # In `x * x` the two uses cannot be told apart.
            return places[0] if places else 0
        self.complete &= not (type(x) in (list, tuple) and Handle in map(type, x))
        self.values.append(x)
        return len(self.values) - 1

    def __getattr__(self, name):
        method = getattr(builder, name)

        def call(*arguments):
            places, result = [*map(self._place, arguments)], method(*arguments)
            if not name.startswith(_PURE) or self.varying.intersection(places):
                self.varying.add(len(self.values))
                self.steps.append((method, places, len(self.values)))
            self.values.append(result)
            return result

        return call if callable(method) else method

    def replayer(self, result):
        """A function from other handles of the same types to the result, or None."""
        last = self._place(result.handle) if type(result) is Tensor and result.handle is not None else None
        if not self.complete or type(result) is not Tensor:
            return None
        steps, fields = self.steps, vars(result) | {"handle": None}
        constants = [None if place in self.varying else x for place, x in enumerate(self.values)][self.inputs :]

        def replay(values):
            values += constants
            for method, places, target in steps:
                values[target] = method(*map(values.__getitem__, places))
            return _with_handle(fields, None if last is None else values[last])

        return replay


def _recorded(builtin):
    replayers = {}

    def call(*arguments, _semantic=None, **options):
        if _semantic is not None:  # One built-in calls another.
            return builtin(*arguments, _semantic=_semantic, **options)
        key, handles = [*options], []
        try:
            for x in (*arguments, *options.values()):
                if type(x) is Tensor:
                    key.append(x.type.name)
                    handles.append(x.handle)
                else:
                    key.append(_describe(x))
        except LookupError:
            return builtin(*arguments, _semantic=_SEMANTIC, **options)
        if replay := replayers.get(key := tuple(key)):
            return replay(handles)
        recorder = _Recorder(handles)
        result = builtin(*arguments, _semantic=TritonSemantic(recorder), **options)
        replayers[key] = recorder.replayer(result)
        return result

    return call


def _new_handle(self, data, dtype):
    self.data, self.dtype, self.attr = data, dtype, {}


def _binary_op(lhs, rhs, operation):
    data = operation(lhs.data, rhs.data)
    if data.itemsize > lhs.data.itemsize:  # It may have to be narrowed again.
        return interpreter.InterpreterBuilder.binary_op(builder, lhs, rhs, operation)
    return Handle(data, lhs.dtype.scalar)


def _expand_dims(x, axis):
    shape = x.data.shape
    return Handle(x.data.reshape((*shape[:axis], 1, *shape[axis:])), x.dtype.scalar)


def _broadcast(x, shape):
    if not x.data.flags.c_contiguous:
        return Handle(np.broadcast_to(x.data, shape), x.dtype.scalar)
    strides = [0 if size == 1 else stride for size, stride in zip(x.data.shape, x.data.strides, strict=True)]
    return Handle(np.ndarray(shape, x.data.dtype, x.data, 0, strides), x.dtype.scalar)


def install():
    patch, numpy_dtype, patched, dtypes = interpreter._patch_lang, interpreter._get_np_dtype, set(), {}

    def patch_once(function):
        """The interpreter would patch `triton.language` again on every call of a kernel or a helper."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    interpreter._patch_attr = lambda owner, name, builtin, _, scope: scope.set_attr(owner, name, _recorded(builtin))
    interpreter._get_np_dtype = lambda x: dtypes.get(x.name) or dtypes.setdefault(x.name, numpy_dtype(x))
    Handle.__init__ = _new_handle
    builder.binary_op, builder.create_expand_dims, builder.create_broadcast = _binary_op, _expand_dims, _broadcast
    # It would compute every overflow check and then drop it, as it does all device assertions.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
