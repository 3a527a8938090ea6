"""Kernels for Kimi K3 and its relatives. Each has the name and signature of its torch reference in `reference.ops`."""

from . import layers as layers
from .backend import NAME

if NAME == "cann":
    from .cann import packages as packages
    from .cann import vendor as vendor
    from .cann.operators import *  # noqa: F403
    from .cann.operators import __all__ as __all__
    from .cann.operators import by_address as _by_address
    from .cann.operators import triton_failure as triton_failure

    globals().update(_by_address)
elif NAME == "cuda":
    from .common.addresses import gather_entries as gather_entries
    from .cuda.experts import experts_at as experts_at
    from .cuda.experts import int4_rows_experts as int4_rows_experts
    from .cuda.mailbox import copy_words as copy_words
    from .cuda.operators import *  # noqa: F403
    from .cuda.operators import __all__ as __all__
    from .cuda.wide_experts import trainable_experts as trainable_experts
else:
    from .cpu import *  # noqa: F403
    from .cpu import __all__ as __all__
