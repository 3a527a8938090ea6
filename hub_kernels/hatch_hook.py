"""Builds the kernel repo whenever the package is built or installed."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelRepoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        repo = runpy.run_path(str(Path(self.root, "hub_kernels", "build.py")))["build"]()
        relative = repo.relative_to(Path(self.root).resolve()).as_posix()
        build_data["artifacts"] += [f"/{relative}/build/**/*.{suffix}" for suffix in ("py", "c", "h", "json", "md")]
