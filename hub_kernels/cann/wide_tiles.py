"""Ascend runs the experts' products on one kernel, at any number of tokens."""


def suit(pairs_per_expert: float, width: int) -> bool:
    return False
