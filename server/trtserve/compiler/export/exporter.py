"""Exports one model with PyTorch's exporter, and checks the result. It is a child's whole work."""

import errno
import inspect
import logging
import os
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from trtserve.compiler.export.cached import GRAPH_NAME, TOKENIZER_NAME, Job, Report
from trtserve.compiler.export.comparison import Inputs, require_same_answers
from trtserve.errors import TrtserveError, UnsupportedModelError
from trtserve.spec.tensors import Array

logger = logging.getLogger(__name__)

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# Rows and tokens. The first is traced: the exporter takes a size of 1, or two that are equal, to be
# part of the model. The last two pass the windows and blocks that attention often has.
_TEXT_SHAPES = ((2, 11), (1, 0), (1, 7), (3, 20), (9, 67), (2, 263), (1, 1031))
_PICTURE_ROWS = (2, 1, 3, 5)
_USUAL_MAX_LENGTH = 512
_WORDS = (
    "The ferry left at dawn , and by noon the fog had closed the harbour again . Was it 12 or 13 "
    "miles to Ærø ? Никто не знал . 港口有雾 。 Nobody complained : the soup was excellent !"
)


def export(job: Job, source: Path, target: Path) -> Report:
    """Writes the graph and the tokenizer into `target`."""
    _hush_libraries()
    try:
        return _export(job, source, target)
    except TrtserveError:
        raise
    except Exception as error:  # the libraries raise all kinds
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        logger.debug("the export of %s failed", job.name, exc_info=True)
        cause = error.__cause__ or error
        text = " ".join(str(cause).replace(f"{source}{os.sep}", "").split())[:500]
        raise UnsupportedModelError(
            f"it can't be exported: {type(cause).__name__}: {text}"
        ) from None


def _export(job: Job, source: Path, target: Path) -> Report:
    from trtserve.compiler.export import originals

    tokenizer = None
    if job.picture_size is None:
        tokenizer = originals.load_tokenizer(source)
        (target / TOKENIZER_NAME).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    if not job.makes_graph:
        return Report(_versions("transformers"))

    logger.info("exporting %s: step 1 of 3, loading its weights", job.name)
    model, labels = originals.load_model(source, job.task)
    if job.picture_size:
        cases, axes = list(_picture_cases(model, job.picture_size)), {0: "batch_size"}
    else:
        cases, axes = (
            list(_text_cases(job, model, tokenizer)),
            {0: "batch_size", 1: "sequence_length"},
        )
    output = "last_hidden_state" if job.task == "embed" else "logits"
    original = _Original(model, list(cases[0]), output)

    logger.info("exporting %s: step 2 of 3, tracing it", job.name)
    original.write_graph(target / GRAPH_NAME, cases[0], axes)
    logger.info("exporting %s: step 3 of 3, comparing it with the original", job.name)
    errors = require_same_answers(target / GRAPH_NAME, original.run, cases)
    library = type(model).__module__.partition(".")[0]
    return Report(_versions("torch", library), tuple(errors), max(errors.values()), labels)


class _Original:
    """A model as a function from its inputs to the one output that is served."""

    def __init__(self, model: Any, input_names: list[str], output: str) -> None:
        import torch

        class OneOutput(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Any) -> Any:
                if len(tensors) == 1:  # timm has another name for it, and gives the logits alone
                    result = self.model(*tensors)
                    return result if isinstance(result, torch.Tensor) else result[output]
                named = dict(zip(input_names, tensors, strict=True))
                return self.model(**named, return_dict=True)[output]

        self._torch, self._module, self._output = torch, OneOutput().eval(), output

    def run(self, inputs: Inputs) -> Array:
        with self._torch.no_grad():
            return np.asarray(self._module(*map(self._torch.from_numpy, inputs.values())))

    def write_graph(self, path: Path, example: Inputs, axes: dict[int, str]) -> None:
        with self._torch.no_grad():
            program = self._torch.onnx.export(
                self._module,
                tuple(map(self._torch.from_numpy, example.values())),
                input_names=list(example),
                output_names=[self._output],
                dynamic_shapes=((axes,) * len(example),),
                dynamo=True,
                verbose=False,
            )
        # These hold stack traces, with the paths of this machine.
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()
        program.save(path, external_data=True)


def _text_cases(job: Job, model: Any, tokenizer: Any) -> Iterator[Inputs]:
    """Yields batches of real words, whose later rows are shorter and so are padded."""
    taken = inspect.signature(model.forward).parameters
    words, max_length = _WORDS.split(), job.max_length or _USUAL_MAX_LENGTH
    tokenizer.padding_side = "right"  # as the server pads, and with the same id
    own_id = None if job.task == "embed" else getattr(model.config, "pad_token_id", None)
    if own_id is not None and 0 <= own_id < len(tokenizer):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(own_id)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for row_count, length in dict.fromkeys((x, min(y, max_length)) for x, y in _TEXT_SHAPES):
        texts = [
            " ".join(islice(cycle(words), row, row + length // (1 + 3 * row))) or "a" * (length > 0)
            for row in range(row_count)
        ]
        batch = tokenizer(
            *([texts, texts] if job.task == "rerank" else [texts]),
            padding=True,
            truncation=True,
            max_length=length or max_length,
            return_attention_mask=True,
            return_tensors="np",
        )
        if batch["input_ids"].size:  # an empty text has no tokens where no special one is added
            yield {x: batch[x].astype(np.int64) for x in _TEXT_INPUTS if x in batch and x in taken}


def _picture_cases(model: Any, size: tuple[int, int]) -> Iterator[Inputs]:
    """Yields pictures of coloured patches with some noise, of about a normalised photo's spread."""
    if timm_settings := getattr(model, "pretrained_cfg", None):
        channel_count = timm_settings.get("input_size", [3])[0]
    else:
        channel_count = getattr(model.config, "num_channels", 3)
    generator = np.random.default_rng(0)
    down, across = (np.arange(side) * 7 // side for side in size)
    for row_count in _PICTURE_ROWS:
        patches = generator.normal(size=(row_count, channel_count, 7, 7))[..., down, :][..., across]
        pictures = patches + generator.normal(scale=0.2, size=patches.shape)
        yield {"pixel_values": np.ascontiguousarray(pictures, np.float32)}


def _hush_libraries() -> None:
    """Drops their warnings, on which no user could act, unless the log is for debugging."""
    if not logger.isEnabledFor(logging.DEBUG):
        warnings.simplefilter("ignore")
        logging.getLogger().handlers[0].addFilter(logging.Filter("trtserve"))
        silence = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(silence, descriptor)


def _versions(*names: str) -> str:
    return " and ".join(f"{name} {version(name)}" for name in names)
