"""How a model with `text: {task: embed}` makes its vectors: in its graph, and after it."""

from dataclasses import dataclass
from typing import Literal

# The poolings that can be added to a graph. The others are done on the host.
GraphPooling = Literal["mean", "first", "last"]
PoolingMode = Literal["mean", "first", "last", "max", "mean_sqrt_length", "weighted_mean"]

# sentence-transformers' name for a finished vector, which its exports give to that output.
FINISHED_OUTPUT = "sentence_embedding"
TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")


@dataclass(frozen=True)
class GraphSteps:
    """The first steps from tokens to a vector, as far as they can be added to a graph."""

    pooling: GraphPooling | None  # None: all steps are left to the host
    normalizes: bool
    is_complete: bool = True  # False: further steps follow on the host
    preferred_outputs: tuple[str, ...] = ()  # if the config names none


@dataclass(frozen=True)
class Embedding:
    """Where a compiled model has its vectors."""

    output: str  # the name to ask for. The config may hide it from clients.
    is_pooled: bool  # False: it has a vector a token, as a prebuilt plan's may
    is_normalized: bool  # by the graph, so never for a prebuilt plan
    source: str  # the model's own output that it comes from
