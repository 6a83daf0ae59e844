"""A key of a text request that would change the answer is honoured or refused."""

import json

import numpy as np
import pytest

from tests.support.harness import serving
from tests.support.text_models import (
    CLS,
    SEP,
    embedding,
    hidden,
    ids_of,
    logits,
    text_model,
    tokenizer_json,
    tokens,
    unit,
    write_files,
    write_text_model,
)

LONG = "a b c d e f g h i j"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    prompts = {"query": "k ", "passage": "l ", "clustering": "j "}
    write_text_model(folder, "embed", max_length=8, prompts=prompts)
    write_text_model(folder, "queries", prompts={"query": "k "}, default_prompt="query")
    write_text_model(folder, "raw", normalize=False)
    write_text_model(folder, "bare")
    write_files(folder / "bare", {"tokenizer.json": tokenizer_json(before=())})
    short = {"profiles": [{"dims": {"N": [1, 1, 4], "L": [1, 4, 8]}}]}
    write_text_model(folder, "short", config=short, max_length=16)
    write_text_model(folder, "rerank", text_model(1), task="rerank", max_length=12, prompts=prompts)
    write_text_model(folder, "long", text_model(1), task="rerank", max_length=10_000)
    with serving(folder) as server:
        yield server


def embed(server, **fields):
    body = {"model": "embed", "input": "a b", **fields}
    return server.http.post("/v1/embeddings", content=json.dumps(body))


def rerank(server, **fields):
    body = {"model": "rerank", "query": "a b", "documents": ["c d e"], **fields}
    return server.http.post("/v1/rerank", json=body)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt_name": "clustering"}, embedding("j a b")),
        ({"input_type": "search_query"}, embedding("k a b")),
        ({"input_type": "document"}, embedding("l a b")),
        ({"task": "retrieval.passage"}, embedding("l a b")),
        ({"model": "queries"}, embedding("k a b")),
        ({"model": "queries", "input_type": "document"}, embedding("a b")),
        ({"model": "queries", "input": [CLS, 4, SEP], "prompt": ""}, embedding("a")),
        ({"model": "raw", "normalize": True}, embedding("a b")),
        ({"model": "raw", "normalized": False}, tokens("a b").mean(0)),
        ({"output_dimension": 2, "output_dtype": "float"}, unit(embedding("a b")[:2])),
        ({"add_special_tokens": False}, unit(hidden(ids_of("a b")).mean(0))),
        ({"input": LONG, "truncation": True}, embedding("a b c d e f")),
        ({"input": LONG, "truncate": "END"}, embedding("a b c d e f")),
        ({"input": LONG, "truncate": "START"}, embedding("e f g h i j")),
        ({"input": LONG, "truncate": True, "prompt_name": "query"}, embedding("k a b c d e")),
        (
            {"input": "k " * 9000 + LONG, "truncate": True, "truncation_direction": "Left"},
            embedding("e f g h i j"),
        ),
        (
            {"input": [CLS, *ids_of(LONG), SEP], "max_tokens": 4, "truncation_side": "left"},
            embedding("i j"),
        ),
        ({"model": "short", "input": LONG, "truncate_prompt_tokens": 8}, embedding("a b c d e f")),
        ({"user": "x", "priority": 1, "trace": {}, "late_chunking": False}, embedding("a b")),
        ({"prompt_name": None, "input_type": None, "instruction": None}, embedding("a b")),
    ],
)
def test_a_key_of_embeddings_is_honoured(server, fields, expected):
    (item,) = embed(server, **fields).raise_for_status().json()["data"]
    np.testing.assert_allclose(item["embedding"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": [[4, 5, 6]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[32, 8415, 374, 21811] * 9]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[CLS, 4, SEP], [CLS, 4]]}, "input", "input[1] lacks this model's special"),
        ({"model": "bare", "input": [4, SEP]}, "input", '"add_special_tokens": false'),
        ({"model": "queries", "input": [CLS, 4, SEP]}, "input", "can't be put before token ids"),
        ({"prompt_name": "document"}, "prompt_name", "It has 'query', 'passage', 'clustering'"),
        ({"model": "raw", "input_type": "query"}, "input_type", "no prompt for 'query'"),
        ({"task": "text-matching"}, "task", "no prompt for 'text-matching'"),
        ({"prompt_name": "query", "input_type": "query"}, "prompt_name", "Send only one"),
        ({"prompt": "a" * 20_000}, "prompt", "at most 16384 characters"),
        ({"prompt": "\ud800"}, "prompt", "is not valid Unicode"),
        ({"normalize": False}, "normalize", "have length 1"),
        ({"normalize": True, "normalized": False}, "normalized", "disagree"),
        ({"output_dtype": "int8"}, "output_dtype", "'int8' isn't supported"),
        ({"embedding_type": "binary"}, "embedding_type", "float or base64"),
        ({"embed_dtype": "float16"}, "embed_dtype", "isn't supported"),
        ({"late_chunking": True}, "late_chunking", "isn't supported"),
        ({"instruction": "x"}, "instruction", "Send it as `prompt`"),
        ({"normalise": False}, None, "Did you mean 'normalize'?"),
        ({"truncation_direction": "up"}, "truncation_direction", "left or right"),
        ({"input": LONG, "truncate": "NONE"}, "input", "has 12 tokens, and the limit is 8"),
        ({"input": LONG, "truncate_prompt_tokens": 9}, "input", "the limit is 8"),
        ({"model": "short", "input": LONG, "truncate": True}, "input", "the limit is 8"),
        ({"input": "a " * 100_000}, "input", "has over 8 tokens"),
        ({"input": " " * 1_200_000 + "a", "truncate": True}, "input", "over 1048576 characters"),
        ({"input": "a " * 600_000, "truncate": "START"}, "input", "over 1048576 characters"),
        (dict.fromkeys(map(str, range(99)), 0), None, "expected at most 64"),
    ],
)
def test_a_key_of_embeddings_is_refused(server, fields, param, words):
    response = embed(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "pair"),
    [
        ({"rank_fields": ["text"], "documents": [{"text": "c", "id": 1}]}, ("a b", "c")),
        ({"max_tokens_per_doc": 2}, ("a b", "c d")),
        ({"max_tokens_per_doc": 4096, "max_tokens_per_query": 1}, ("a", "c d e")),
        ({"prompt_name": "query"}, ("k a b", "c d e")),
        ({"documents": [LONG], "truncate": "START"}, ("a b", "d e f g h i j")),
        # Of two that are both cut, the longer keeps the odd token, however far off their ends are.
        (
            {"query": "a " * 3001, "documents": ["b " * 3000], "truncate": True},
            ("a " * 5, "b " * 4),
        ),
        (
            {"query": "a " * 3000, "documents": ["b " * 3001], "truncate": True},
            ("a " * 4, "b " * 5),
        ),
    ],
)
def test_a_key_of_reranking_is_honoured(server, fields, pair):
    (result,) = rerank(server, raw_scores=True, **fields).raise_for_status().json()["results"]
    assert result["relevance_score"] == pytest.approx(logits(*pair)[0], abs=1e-5)


def test_other_services_names_for_the_keys_of_reranking_work(server):
    fields = {"documents": ["c", "d"], "top_k": 1, "return_text": True, "use_activation": False}
    (result,) = rerank(server, **fields).json()["results"]
    best = max("cd", key=lambda document: logits("a b", document)[0])
    assert result["document"] == {"text": best}
    assert result["relevance_score"] == pytest.approx(logits("a b", best)[0], abs=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"rank_fields": ["title", "text"]},
        {"max_chunks_per_doc": 10},
        {"instruction": "x"},
        {"max_tokens_per_doc": -1},
        {"documents": [{"text": "a", "image": "x"}]},
    ],
)
def test_a_key_of_reranking_is_refused(server, fields):
    response = rerank(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_a_huge_query_is_cut_unless_its_document_is_huge_too(server):
    fields = {"query": "a " * 400_000, "truncate": True, "raw_scores": True}
    (result,) = rerank(server, documents=["b " * 30_000], **fields).json()["results"]
    assert result["relevance_score"] == pytest.approx(logits("a " * 5, "b " * 4)[0], abs=1e-5)
    assert "over 32768 tokens, as has" in rerank(server, documents=["b " * 40_000], **fields).text


def test_a_call_has_a_limit_on_all_its_tokens(server):
    response = rerank(server, model="long", query="a " * 9000, documents=["b"] * 2048)
    assert response.status_code == 413
    assert "16777216 tokens in all" in response.text
