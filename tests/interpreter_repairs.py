"""Make Triton's interpreter right in bfloat16. test_interpreter.py guards these private patches.

The interpreter keeps bfloat16 as uint16 bit patterns, computes on those integers, and truncates when it narrows.
"""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data):
    bits = np.ascontiguousarray(data, dtype=np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return Handle(np.where(np.isnan(data), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def install():
    dot, cast, patch_tensor = Builder.create_dot, Builder.cast_impl, interpreter._patch_lang_tensor

    def create_dot(self, a, b, *rest):
        return dot(self, _widen(a), _widen(b), *rest)

    def cast_impl(self, source, dtype):
        source = _widen(source)
        return _narrow(source.data) if dtype.scalar == tl.bfloat16 else cast(self, source, dtype)

    def patch_lang_tensor(tensor, scope):
        patch_tensor(tensor, scope)
        # NumPy 2.4 refuses int() of a one-element array, which is how Triton 3.6 reads loop bounds.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    Builder.create_dot, Builder.cast_impl = create_dot, cast_impl
    Builder.get_bf16 = lambda self, value: _narrow(np.array([value], np.float32))
    interpreter._patch_lang_tensor = patch_lang_tensor
