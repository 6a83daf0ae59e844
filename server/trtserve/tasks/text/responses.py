"""Writes OpenAI's and Cohere's answers, in short steps."""

import base64
import uuid
from collections.abc import Iterable, Iterator

import numpy as np
import orjson

from trtserve.errors import InvalidRequestError
from trtserve.protocol.response import Parts
from trtserve.protocol.steps import STEP_BYTES, Steps
from trtserve.spec.tensors import Array
from trtserve.tasks.text.fields import FieldError
from trtserve.tasks.text.parsing import MAX_CHARACTERS
from trtserve.tasks.text.requests import Embed, Rerank
from trtserve.tasks.text.run import Finished


def encode_in_steps(call: Embed | Rerank, finished: Finished, max_bytes: int) -> Steps[Parts]:
    name, count = finished.model, finished.token_count
    if isinstance(call, Embed):
        usage = {"prompt_tokens": count, "total_tokens": count}
        head = {"object": "list", "model": name, "usage": usage, "data": []}
        return _with_items(head, _embeddings(call, finished.values), max_bytes)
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
