"""kimi-hf's torch references, dispatch and self-check. A build has a copy of them in the place of this file."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[4] / "src" / "kimi_hf")]
