"""Embeddings and reranking on a real server, through OpenAI's own client where it has the call."""

import gzip
import json

import numpy as np
import openai
import pytest

from tests.support.harness import at_once, serving, write_model
from tests.support.text_models import (
    CLS,
    SEP,
    WIDTH,
    WORDS,
    embedding,
    hidden,
    ids_of,
    logits,
    sentences,
    text_model,
    unit,
    write_text_model,
)

KEY = "a-key-for-the-text-tests"
GAPS = [{"dims": {"N": [2, 2, 3], "L": size}} for size in (4, [9, 9, 20])]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    models = folder / "models"
    write_text_model(models, "embed", max_length=16)
    write_text_model(models, "raw", pooling="cls", normalize=False, max_length=8, truncate=True)
    write_text_model(models, "fixed", text_model(ids="int32", rows=3, length=16))
    write_text_model(models, "gaps", config={"profiles": GAPS})
    write_text_model(models, "narrow", config={"queue": {"max_size": 1}, "max_batch_size": 2})
    write_text_model(models, "rerank", text_model(1), task="rerank", max_length=16)
    write_text_model(models, "classes", text_model(2, rows=2, length=16), task="rerank")
    write_model(models, "tensors", text_model())
    (folder / "keys").write_text(f"infer {KEY}\n")
    flags = ("--api-keys", folder / "keys", "--max-request-size", "8MiB")
    with serving(models, *flags, "--cache-dir", folder / "cache") as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def embed(client, texts, model="embed", **fields):
    answer = client.embeddings.create(model=model, input=texts, extra_body=fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


def rerank(server, query, documents, model="rerank", path="/v1/rerank", **fields):
    body = {"model": model, "query": query, "documents": documents, **fields}
    return server.http.post(path, content=json.dumps(body))


def scores(response):
    results = sorted(response.raise_for_status().json()["results"], key=lambda x: x["index"])
    return [each["relevance_score"] for each in results]


def sigmoid(value):
    return 1 / (1 + np.exp(-value))


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_a_string_gets_its_vector_and_its_usage(client, encoding):
    answer = client.embeddings.create(
        model="embed", input="a b c d e f", encoding_format=encoding, user="someone"
    )
    assert (answer.object, answer.model, answer.data[0].object) == ("list", "embed", "embedding")
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == 8
    assert_close(answer.data[0].embedding, embedding("a b c d e f"))


@pytest.mark.parametrize("model", ["embed", "fixed", "gaps", "narrow"])
def test_a_long_list_comes_back_in_order_and_counts_once(server, client, model):
    texts = sentences(2048 if model == "embed" else 200)
    embed(client, "a", model)
    counts = {"requests_total": {"outcome": "success"}, "request_duration_seconds_count": {}}
    before = [server.metric(name, model=model, **labels) for name, labels in counts.items()]
    assert_close(embed(client, texts, model), list(map(embedding, texts)))
    after = [server.metric(name, model=model, **labels) for name, labels in counts.items()]
    assert after == [count + 1 for count in before]


def test_calls_at_once_get_their_own_answers(client):
    lists = [sentences(count) for count in range(60, 68)]
    for texts, vectors in zip(lists, at_once(lambda x: embed(client, x), lists), strict=True):
        assert_close(vectors, list(map(embedding, texts)))


def test_empty_text_and_a_nul_are_embedded(client):
    assert_close(embed(client, ["", "a \0"]), [embedding(""), embedding("a unknown")])


def test_token_ids_are_used_as_they_are(client):
    assert_close(embed(client, [CLS, 4, 5, SEP]), [embedding("a b")])
    bare = embed(client, [[4], [5, 6]], add_special_tokens=False)
    assert_close(bare, [unit(hidden(x).mean(0)) for x in ([4], [5, 6])])


def test_dimensions_cut_and_only_a_normalised_vector_is_scaled_again(client):
    assert_close(embed(client, "a b", dimensions=2), [unit(embedding("a b")[:2])])
    assert_close(embed(client, "a b", "raw", dimensions=2), hidden([CLS])[:, :2])


def test_truncation_keeps_the_special_tokens(client):
    text, cut = "a b " * 20, [embedding("a b " * 7)]
    assert_close(embed(client, text, truncate=True), cut)
    assert_close(embed(client, [CLS, *ids_of(text), SEP], truncate=True), cut)
    assert_close(embed(client, text, truncate_prompt_tokens=-1), cut)
    assert_close(embed(client, text, truncate_prompt_tokens=5), [embedding("a b a")])
    assert_close(embed(client, " " * 50_000 + text * 40_000, truncate=True), cut)


def test_a_request_overrules_the_configs_truncation(client):
    assert client.embeddings.create(model="raw", input="a " * 20).usage.total_tokens == 8
    with pytest.raises(openai.BadRequestError, match="has 22 tokens, and the limit is 8"):
        embed(client, "a " * 20, "raw", truncate=False)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": ["a", "a " * 15]}, "input", "input[1] has 17 tokens, and the limit is 16"),
        ({"input": "a " * 9000}, "input", "input[0] has 9002 tokens"),
        ({"input": "a " * 600_000}, "input", "input[0] has over 1048576 characters"),
        ({"input": "a " * 19, "model": "gaps"}, "input", "has 21 tokens, and the limit is 20"),
        ({"input": [CLS, *[4] * 15, SEP]}, "input", "input[0] has 17 tokens"),
        (
            {"input": [[CLS, SEP], [CLS, len(WORDS), SEP]]},
            "input",
            "input[1]: got 16, expected a token id",
        ),
        ({"input": [CLS, -1, SEP]}, "input", "from 0 to 15"),
        ({"input": [CLS, True, SEP]}, "input", "got true"),
        ({"input": [[4], []]}, "input", "input[1]: got []"),
        ({"input": ["a", 4]}, "input", "input[1]: got 4, expected a string"),
        ({"input": ["a", "b\ud800"]}, "input", "input[1] is not valid Unicode: character 1"),
        ({"input": ["a"] * 2049}, "input", "got 2049 items, expected at most 2048"),
        ({"input": []}, "input", "got []"),
        ({"input": None}, "input", "got nothing"),
        ({"dimensions": WIDTH + 1}, "dimensions", "at most the model's 6"),
        ({"dimensions": 0}, "dimensions", "at least 1"),
        ({"encoding_format": "int8"}, "encoding_format", "float or base64"),
        ({"truncate": "yes"}, "truncate", "true or false"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "2 special tokens"),
        ({"model": None}, "model", "expected a string"),
        ({"model": "rerank"}, "model", "Call /v1/rerank"),
        ({"model": "tensors"}, "model", "`text: {task: embed}`"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(server, fields, param, words):
    body = json.dumps({"model": "embed", "input": "a", **fields})
    response = server.http.post("/v1/embeddings", content=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]
    assert (error["code"] == "context_length_exceeded") == ("the limit is" in error["message"])


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "code"),
    [
        ("POST", "embeddings", {"content": "{"}, 400, None),
        ("POST", "embeddings", {"content": "[]"}, 400, None),
        ("POST", "embeddings", {"content": b" " * (9 << 20)}, 413, None),
        ("POST", "embeddings", {"json": {"model": "x", "input": "a"}}, 404, "model_not_found"),
        ("POST", "rerank", {"headers": {"authorization": "Bearer x"}}, 401, "invalid_api_key"),
        ("GET", "models", {"headers": {"authorization": ""}}, 401, "invalid_api_key"),
        ("GET", "models/tensors", {}, 404, "model_not_found"),
        ("GET", "models/some/one", {}, 404, "model_not_found"),
        ("GET", "embeddings", {}, 405, None),
        ("POST", "models", {}, 405, None),
        ("POST", "chat/completions", {}, 404, None),
    ],
)
def test_every_failure_has_openais_body(server, method, path, options, status, code):
    response = server.http.request(method, f"/v1/{path}", **options)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code)
    assert (list(error), error["type"]) == (
        ["message", "type", "param", "code"],
        "invalid_request_error",
    )


def test_a_compressed_body_is_read(server):
    body = gzip.compress(json.dumps({"model": "embed", "input": "a"}).encode())
    response = server.http.post(
        "/v1/embeddings", content=body, headers={"content-encoding": "gzip"}
    )
    assert_close(response.json()["data"][0]["embedding"], embedding("a"))


def test_the_list_has_the_models_that_take_text(client):
    names = [each.id for each in client.models.list()]
    assert names == ["classes", "embed", "fixed", "gaps", "narrow", "raw", "rerank"]
    assert client.models.retrieve("rerank").task == "rerank"


def test_the_routes_are_described(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {"/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/models"} <= set(paths)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(server, path):
    documents = list(dict.fromkeys(sentences(40, most_words=6)))
    expected = sigmoid(np.array([logits("a b", each)[0] for each in documents]))
    response = rerank(server, "a b", documents, path=path)
    results = response.json()["results"]
    assert_close(scores(response), expected)
    assert_close([each["relevance_score"] for each in results], sorted(expected, reverse=True))
    assert "document" not in results[0]


def test_two_logits_give_the_last_class_of_their_softmax(server):
    documents = ["a", "b c", "d e f"]
    shares = np.exp([logits("g", each)[:2] for each in documents])
    assert_close(scores(rerank(server, "g", documents, "classes")), shares[:, 1] / shares.sum(1))


def test_ties_keep_their_order_and_top_n_cuts(server):
    documents = ["a", {"text": "a"}] * 20
    results = rerank(server, "b", documents, top_n=30, return_documents=True).json()["results"]
    assert [each["index"] for each in results] == list(range(30))
    assert results[0]["document"] == results[1]["document"] == {"text": "a"}


def test_no_documents_give_no_results(server):
    assert scores(rerank(server, "a", [])) == []


def test_a_long_pair_is_refused_or_its_longer_text_is_cut(server):
    error = rerank(server, "a b", ["c", "d " * 20]).json()["error"]
    assert "documents[1] has 25 tokens with the query, and the limit is 16" in error["message"]
    for given, cut in [
        (("a b", "d " * 20), ("a b", "d " * 11)),
        (("a " * 20, "d"), ("a " * 12, "d")),
    ]:
        response = rerank(server, given[0], [given[1]], truncate=True)
        assert_close(scores(response), [sigmoid(logits(*cut)[0])])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, ["a"]), "query: got nothing"),
        (("\udc00", ["a"]), "query is not valid Unicode"),
        (("a" * 1_100_000, ["a"]), "query has over 1048576 characters"),
        (("a", "b"), "documents: got 'b', expected a list"),
        (("a", ["b", {"title": "c"}]), "documents[1]: got"),
        (("a", ["b"], None), "model: got nothing"),
        (("a", ["b"], "embed"), "Call /v1/embeddings"),
    ],
)
def test_a_bad_rerank_is_refused_in_the_form_of_its_path(server, arguments, words):
    first, second = (rerank(server, *arguments, path=f"/{x}/rerank") for x in ("v1", "v2"))
    assert first.status_code == second.status_code == 400
    assert words in second.json()["error"] == first.json()["error"]["message"]
