"""Where a model with `text: {task: embed}` has its vectors, and what is left to do to them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Embedding:
    output: str  # the name to ask for. The config may hide it from clients.
    is_pooled: bool  # False: it has a vector a token, as a prebuilt plan's may
    is_normalized: bool  # by the graph, so never for a prebuilt plan
