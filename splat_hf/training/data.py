"""The rows that a run trains on."""

from ..data.rows import Rows, class_names, read_texts

__all__ = ["Rows", "class_names", "read_texts"]
