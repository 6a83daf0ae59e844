"""Writes OpenAI's, Cohere's and vLLM's answers, in short steps."""

import base64
import time
import uuid
from collections.abc import Iterable, Iterator

import numpy as np
import orjson

from trtserve.errors import InvalidRequestError
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import STEP_BYTES, Steps
from trtserve.spec.tensors import Array
from trtserve.tasks import classes
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.parsing import MAX_CHARACTERS
from trtserve.tasks.text.requests import Classify, Embed, Rerank, TextCall
from trtserve.tasks.text.run import Finished


def encode_in_steps(call: TextCall, name: str, finished: Finished, max_bytes: int) -> Steps[Parts]:
    count = finished.token_count
    usage = {"prompt_tokens": count, "total_tokens": count}
    head: dict[str, object] = {"object": "list", "model": name, "usage": usage, "data": []}
    if isinstance(call, Embed):
        return _with_items(head, _embeddings(call, finished.values), max_bytes)
    if isinstance(call, Classify):
        assert finished.classes is not None
        items = classes.items(finished.classes, finished.values, is_raw=call.returns_logits)
        head = {"id": f"classify-{uuid.uuid4().hex}", "created": int(time.time()), **head}
        return _with_items(head, items, max_bytes)
    usage = {"total_tokens": count if call.documents else 0}
    head = {"id": str(uuid.uuid4()), "model": name, "usage": usage, "results": []}
    return _with_items(head, _ranked(call, finished.values[: len(call.documents), 0]), max_bytes)


def _embeddings(call: Embed, vectors: Array) -> Iterator[object]:
    for index, vector in enumerate(vectors):
        embedding = base64.b64encode(vector.data).decode() if call.is_base64 else vector
        yield {"object": "embedding", "index": index, "embedding": embedding}


def _ranked(call: Rerank, logits: Array) -> Iterator[object]:
    """Yields the results by their logits, which still differ where scores are 0 or 1."""
    exact = logits.astype(np.float64)
    scores = (exact if call.returns_logits else np.exp(-np.logaddexp(0, -exact))).tolist()
    for index in np.argsort(-logits, kind="stable")[: call.top_n].tolist():
        result = {"index": index, "relevance_score": scores[index]}
        if call.returns_documents:
            if len(call.documents[index]) > MAX_CHARACTERS:
                raise FieldError(
                    f"documents[{index}] has over {MAX_CHARACTERS} characters, too many to return",
                    "return_documents",
                )
            result["document"] = {"text": call.documents[index]}
        yield result


def _with_items(head: object, items: Iterable[object], max_bytes: int) -> Steps[Parts]:
    """Encodes `head`, with the items in the empty list that it ends with."""
    parts: Parts = []
    piece, size_bytes = bytearray(orjson.dumps(head)[:-2]), 0
    for index, item in enumerate(items):
        piece += b"," * bool(index) + orjson.dumps(item, option=orjson.OPT_SERIALIZE_NUMPY)
        if size_bytes + len(piece) + 2 > max_bytes:
            raise InvalidRequestError.of_outputs(max_bytes)
        if len(piece) >= 2 * STEP_BYTES:
            parts.append(bytes(piece))
            piece, size_bytes = bytearray(), size_bytes + len(piece)
            yield
    return [*parts, bytes(piece + b"]}")]
