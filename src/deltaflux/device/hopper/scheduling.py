"""Ways to steer the compilers and the warp schedulers, for kernels that use nearly every register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def execute(code: gl.constexpr) -> None:
    """PTX with no operands, run by every thread."""
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1)


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """x through an empty instruction, which LLVM cannot reason about."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@gluon.jit
def varying(value: gl.tensor, counter: gl.tensor) -> gl.tensor:
    """`value`, as if it depended on a counter below 2^30, so that nothing is computed from it ahead of the loop."""
    return value + (opaque(counter) >> 30)


@gluon.jit
def always(counter: gl.tensor, SALT: gl.constexpr) -> gl.tensor:
    """True for a counter below 2^30, and to the compiler another condition for each SALT.

    ptxas puts arithmetic off until after the next product has started, and then spills its inputs. It cannot put off
    what is under a condition.
    """
    return counter != 2**30 + SALT


@gluon.jit
def second_group_follows() -> None:
    """The second of two warpgroups waits for `first_group_leads`. Use the pair at most once between barriers."""
    execute("{ .reg .pred second; mov.u32 $0, %tid.x; setp.ge.u32 second, $0, 128; @second bar.sync 1, 256; }")


@gluon.jit
def first_group_leads() -> None:
    execute("{ .reg .pred first; mov.u32 $0, %tid.x; setp.lt.u32 first, $0, 128; @first bar.arrive 1, 256; }")
