"""`use_kernels` for our models. transformers' own would fetch other people's kernels from the Hub, unasked."""

from typing import Any

from torch import nn

from ...ops.operators import OperatorModule


class KernelSwitch:
    """Goes before a `PreTrainedModel` among the bases."""

    def set_use_kernels(self: Any, use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> None:
        """Switch this model between the kernels and the torch operators."""
        for module in self.modules():
            if isinstance(module, OperatorModule):
                module.kernels_enabled = bool(use_kernels)
        if kernel_config is not None:
            super().set_use_kernels(use_kernels, kernel_config, *args, **kwargs)  # type: ignore[misc]

    @property
    def use_kernels(self: Any) -> bool:
        return any(module.kernels_enabled for module in self.modules() if isinstance(module, OperatorModule))

    @use_kernels.setter
    def use_kernels(self, value: bool) -> None:
        self.set_use_kernels(value)

    def train(self: Any, mode: bool = True) -> Any:
        return nn.Module.train(self, mode)
