"""The usual client libraries, with their defaults, against the example in engines/."""

from importlib.resources import files

import cohere
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai import OpenAIEmbedding
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.reference_texts import DOCUMENTS, QUERIES, diary

MODEL = "all-MiniLM-L6-v2"
TEXTS = ["A cat is sleeping", diary(30)]


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    """LlamaIndex ships the vocabulary that tiktoken would fetch, and LiteLLM its list of prices."""
    vocabularies = files("llama_index.core") / "_static/tiktoken_cache"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(vocabularies))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(f"sentence-transformers/{MODEL}", device="cpu")


@pytest.fixture
def check(reference, note_worst):
    def check(vectors, texts):
        error = np.abs(np.array(vectors) - reference.encode(texts)).max()
        note_worst("clients: difference in a component", error)
        assert error < 1e-5

    return check


def test_langchain_is_told_the_one_setting_that_it_needs(server, check):
    settings = {"model": MODEL, "base_url": f"{server.url}/v1", "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**settings).embed_documents(TEXTS[:1])
    embeddings = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
    check(embeddings.embed_documents(TEXTS), TEXTS)


def test_llamaindex_indexes_its_default_chunks(server, reference, check):
    embedder = OpenAIEmbedding(model_name=MODEL, api_base=f"{server.url}/v1", api_key="unused")
    documents = [Document(text=diary(200)), Document(text=DOCUMENTS[2])]
    index = VectorStoreIndex.from_documents(documents, embed_model=embedder)
    chunks = {key: node.text for key, node in index.docstore.docs.items()}
    assert max(len(reference.tokenizer.tokenize(text)) for text in chunks.values()) > 512
    check(list(map(index.vector_store.get, chunks)), list(chunks.values()))
    assert index.as_retriever().retrieve(QUERIES["lentils"])[0].text == DOCUMENTS[2]


def test_litellm_embeds(server, check):
    import litellm  # it reads the environment as it is imported

    settings = {"api_base": f"{server.url}/v1", "api_key": "unused"}
    answer = litellm.embedding(model=f"openai/{MODEL}", input=TEXTS, **settings)
    check([each["embedding"] for each in answer.data], TEXTS)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere_reranks(server, kind):
    client, query = kind(api_key="unused", base_url=server.url), QUERIES["ferry"]
    results = client.rerank(model="reranker", query=query, documents=DOCUMENTS).results
    ranked = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").rank(
        query, DOCUMENTS
    )
    assert [each.index for each in results] == [each["corpus_id"] for each in ranked]
    expected = [1 / (1 + np.exp(-each["score"])) for each in ranked]
    assert [each.relevance_score for each in results] == pytest.approx(expected, abs=1e-5)


def test_coheres_fields_to_rank_by_are_refused(server):
    client, documents = cohere.Client(api_key="unused", base_url=server.url), [{"text": "a"}]
    with pytest.raises(cohere.BadRequestError, match="rank_fields"):
        client.rerank(model="reranker", query="a", documents=documents, rank_fields=["title"])
