"""/v1/rerank against sentence-transformers' CrossEncoder."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder

from tests.support.reference_texts import DOCUMENTS, QUERIES


@pytest.fixture(scope="module")
def reference():
    return CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")


@pytest.mark.parametrize("top_n", [None, 3])
@pytest.mark.parametrize("name", QUERIES)
def test_documents_have_the_cross_encoders_order_and_scores(
    server, reference, note_worst, name, top_n
):
    body = {"model": "reranker", "query": QUERIES[name], "documents": DOCUMENTS}
    body |= {"top_n": top_n} if top_n else {}
    results = server.http.post("/v1/rerank", json=body).raise_for_status().json()["results"]

    # This model's own setting is to give logits. Cohere's scores lie between 0 and 1.
    ranked = reference.rank(QUERIES[name], DOCUMENTS, top_k=top_n, activation_fn=torch.nn.Sigmoid())
    assert [each["index"] for each in results] == [each["corpus_id"] for each in ranked]
    got = np.array([each["relevance_score"] for each in results])
    error = np.abs(got / [float(each["score"]) for each in ranked] - 1).max()
    note_worst("reranker: relative difference in a score", error)
    assert error < 1e-3


def test_raw_scores_are_the_cross_encoders_own(server, reference, note_worst):
    body = {"model": "reranker", "query": QUERIES["ferry"], "documents": DOCUMENTS}
    results = server.http.post("/v1/rerank", json=body | {"raw_scores": True}).json()["results"]
    expected = [each["score"] for each in reference.rank(QUERIES["ferry"], DOCUMENTS)]
    error = np.abs(np.subtract([each["relevance_score"] for each in results], expected)).max()
    note_worst("reranker: difference in a logit", error)
    assert error < 1e-4
