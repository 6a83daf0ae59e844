"""How a classifier's output becomes labels and probabilities."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["softmax", "sigmoid", "none"]
# What a hub model can be served for. All but the last are values of `text.task`.
PretrainedTask = Literal["embed", "rerank", "classify", "classify pictures"]


@dataclass(frozen=True)
class Classes:
    output: str  # the name to ask for. The config may hide it from clients.
    labels: tuple[str, ...]  # empty: the model names none
    activation: Activation | None  # None: softmax, or the sigmoid of a lone class

    def label(self, index: int) -> str:
        return self.labels[index] if self.labels else f"LABEL_{index}"  # as in transformers
