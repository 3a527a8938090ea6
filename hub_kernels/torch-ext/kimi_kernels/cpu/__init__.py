"""Routed experts with 4-bit weights on the host's cores. The C source is compiled on first use."""

from .experts import Arrival, Format, Host, Job, describe

__all__ = ["Arrival", "Format", "Host", "Job", "describe"]
