"""The few steps that each kind of hardware wants done in its own way."""

from ..backend import NAME

if NAME == "cann":
    from ..cann.primitives import *  # noqa: F403
else:
    from ..cuda.primitives import *  # noqa: F403
