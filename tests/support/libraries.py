"""What a pretrained model's own library answers, beside what the server does."""

import base64
import io

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageOps
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.photographs import PHOTOGRAPHS, make_jpeg
from tests.support.reference_texts import DOCUMENTS, QUERIES, TEXTS

FP32 = {"dtype": torch.float32}


def call(server, route, **body):
    answer = server.http.post(f"/v1/{route}", json=body, timeout=600)
    assert answer.is_success, answer.text
    return answer.json()


def embeddings(server, name, where):
    """Returns the server's vectors and the library's. So do the others, of their own numbers."""
    texts = list(TEXTS.values())
    got = [
        each["embedding"] for each in call(server, "embeddings", model=name, input=texts)["data"]
    ]
    library = SentenceTransformer(where, device="cpu", model_kwargs=FP32)
    return np.array(got), library.encode(texts, batch_size=1)


def relevance(server, name, where):
    library, got, expected = CrossEncoder(where, device="cpu", model_kwargs=FP32), [], []
    for query in (*QUERIES.values(), ""):
        results = call(server, "rerank", model=name, query=query, documents=DOCUMENTS)["results"]
        got += [x["relevance_score"] for x in sorted(results, key=lambda each: each["index"])]
        pairs = [(query, each) for each in DOCUMENTS]
        expected += list(library.predict(pairs, activation_fn=torch.nn.Sigmoid()))
    return np.array(got), np.array(expected)


def text_classes(server, name, where):
    texts = list(TEXTS.values())
    library = transformers.pipeline("text-classification", where, device="cpu", **FP32)
    answers, labels = library(texts, top_k=None, truncation=True), library.model.config.id2label
    data = call(server, "classify", model=name, input=texts)["data"]
    assert [each["label"] for each in data] == [each[0]["label"] for each in answers]
    by_label = [{x["label"]: x["score"] for x in each} for each in answers]
    expected = [[each[labels[index]] for index in range(len(labels))] for each in by_label]
    return np.array([each["probs"] for each in data]), np.array(expected)


def picture_classes(server, name, where):
    urls, pictures = _pictures()
    # Its other backend resizes with torchvision, which rounds a level differently here and there.
    processor = transformers.AutoImageProcessor.from_pretrained(where, backend="pil")
    library = transformers.pipeline(
        "image-classification", where, image_processor=processor, device="cpu", **FP32
    )
    labels, data = library.model.config.id2label, call(server, "classify", model=name, input=urls)
    assert [x["label"] for x in data["data"]] == [x[0]["label"] for x in library(pictures)]
    with torch.no_grad():  # since some labels are there twice
        logits = library.model(**processor(pictures, return_tensors="pt")).logits
    assert server.metadata(name.rpartition("/")[2])["classes"]["labels"] == list(labels.values())
    return np.array([each["probs"] for each in data["data"]]), logits.softmax(-1).numpy()


def timm_classes(server, name, where):
    urls, pictures = _pictures()
    source = "local-dir" if where.startswith("/") else "hf-hub"
    model = timm.create_model(f"{source}:{where}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack(list(map(transform, pictures)))).softmax(-1).numpy()
    data = call(server, "classify", model=name, input=urls)["data"]
    labels = transformers.AutoConfig.from_pretrained(where).id2label
    assert [each["label"] for each in data] == [labels[each] for each in expected.argmax(-1)]
    return np.array([each["probs"] for each in data]), expected


def _pictures():
    forms = ("landscape", "portrait", "large", "small", "exif-6")
    jpegs = [make_jpeg(name, form) for name in PHOTOGRAPHS for form in forms]
    urls = [f"data:image/jpeg;base64,{base64.b64encode(each).decode()}" for each in jpegs]
    opened = (ImageOps.exif_transpose(Image.open(io.BytesIO(each))) for each in jpegs)
    return urls, [each.convert("RGB") for each in opened]
