"""Moved to `loading/model_classes.py`."""

from ..loading.model_classes import model_class_of

__all__ = ["model_class_of"]
