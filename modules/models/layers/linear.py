"""A linear map, or a stack of equal ones."""

from typing import NamedTuple


class Linear(NamedTuple):
    name: str  # Its tensors are this name's `.weight` and `.bias`.
    outputs: int
    inputs: int
    has_bias: bool = False
    is_sensitive: bool = False  # A small matrix with a large effect, such as a router, is never rounded to int8.
    stack: int = 0  # If there is a map for each expert or for each head, this is their number.
