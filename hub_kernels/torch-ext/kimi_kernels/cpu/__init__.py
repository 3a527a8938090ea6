"""Routed experts with 4-bit weights on the host's cores. The C source is compiled on first use."""

from .experts import Format, Host, Job, describe

__all__ = ["Format", "Host", "Job", "describe"]
