"""/v1/embeddings, through the `openai` client, against sentence-transformers."""

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.support.reference_texts import TEXTS, diary

LEAST_COSINE = 0.9999
MAX_TOKENS = 256
SERVED = ["all-MiniLM-L6-v2", "embedder"]


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(params=SERVED)
def check(request, client, reference, note_worst):
    def check(given):
        texts = [given] if isinstance(given, str) else given
        answer = client.embeddings.create(model=request.param, input=given)
        got = np.array([each.embedding for each in answer.data])
        expected = reference.encode(texts).astype(np.float64)
        assert got.shape == expected.shape
        lengths = np.linalg.norm(got, axis=1)
        cosines = np.sum(got * expected, axis=1) / lengths / np.linalg.norm(expected, axis=1)
        note_worst(f"{request.param}: 1 - cosine", 1 - cosines.min())
        note_worst(f"{request.param}: difference in a component", np.abs(got - expected).max())
        assert cosines.min() >= LEAST_COSINE
        assert lengths == pytest.approx(1, abs=1e-5)
        ids = reference.tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
        assert answer.usage.prompt_tokens == sum(map(len, ids))

    return check


def test_the_long_texts_lie_on_each_side_of_the_limits(reference):
    """The tokenizer's file cuts at 128, sentence-transformers at 256, and the model ends at 512."""
    under, over, far_over = (
        len(reference.tokenizer(TEXTS[f"over-{count}-tokens"])["input_ids"])
        for count in (128, 256, 512)
    )
    assert 128 < under < reference.max_seq_length == MAX_TOKENS < over < 512 < far_over


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_alone_has_the_vector_of_sentence_transformers(check, name):
    check(TEXTS[name])


def test_so_has_each_text_of_a_mixed_list(check):
    check([*TEXTS.values(), *(diary(count % 19) for count in range(0, 200, 5))])
