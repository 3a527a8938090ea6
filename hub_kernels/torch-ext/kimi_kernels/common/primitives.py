"""The few steps that each kind of hardware wants done in its own way."""

import triton
import triton.language as tl

from ..backend import NAME

if NAME == "cann":
    from ..cann.primitives import *  # noqa: F403
else:
    from ..cuda.primitives import *  # noqa: F403

ON_ASCEND = tl.constexpr(NAME == "cann")


@triton.jit
def storable(x):
    """Makes a tile that a loop carries a computed one. Huawei's compiler stores that whole, not value by value."""
    return x * tl.num_programs(1).to(tl.float32) if ON_ASCEND else x  # a one that it cannot fold away
