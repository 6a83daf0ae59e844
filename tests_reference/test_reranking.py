"""/v1/rerank against sentence-transformers' CrossEncoder."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder

DOCUMENTS = [
    "Ferries stay in port when fog cuts visibility below two hundred metres.",
    "The first boat to the island leaves at six, and the crossing takes an hour.",
    "Red lentils need no soaking, and soften in about twenty minutes.",
    "Simmer green lentils for half an hour; salt them near the end.",
    "A laptop runs hot when dust blocks its fan.",
    "Batteries last longer if they are kept away from heat.",
    "The central bank left interest rates unchanged for a third month.",
    "A goalkeeper may not pick up a deliberate pass from a team-mate.",
    "Паром не вышел из-за тумана.",
    "今天早上港口有雾。",
    "",
    # Over the model's 512 tokens, so it is cut.
    " ".join(f"On day {day} the harbour master logged fog until noon." for day in range(70)),
]
QUERIES = {
    "ferry": "why was the ferry cancelled",
    "lentils": "How long do lentils take to cook?",
    "laptop": "computer overheating",
    "football": "back-pass rule",
    "russian": "Почему не вышел паром?",
    "long": " ".join(f"Was there fog in the harbour on day {day}?" for day in range(40)),
}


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
