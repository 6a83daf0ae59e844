"""The files of tiny pretrained models, as the hub has them, and the answers that they give."""

import base64

import numpy as np
from onnx import numpy_helper

from tests.support import text_models
from tests.support.harness import parse_model

LABELS = ["cold", "mild", "hot"]
COLOURS = ["red", "green", "blue"]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": 8}
PROCESSOR |= {"image_mean": MEAN, "image_std": STD}


def text_files(architecture, logit_count=0, **settings):
    graph = text_models.text_model(logit_count)
    return {
        "config.json": {"architectures": [architecture], "model_type": "bert", **settings},
        "tokenizer.json": text_models.tokenizer_json(),
        "tokenizer_config.json": {"model_max_length": 12},
        "onnx/model.onnx": graph.SerializeToString(),
    }


def embedder():
    return text_files("BertModel") | text_models.module_files("cls", "Normalize")


def reranker():
    return text_files("BertForSequenceClassification", 1, id2label={"0": "LABEL_0"})


def text_classifier(labels=LABELS, **settings):
    names = dict(enumerate(labels))
    return text_files("BertForSequenceClassification", len(labels), id2label=names, **settings)


def picture_graph(name="pixel_values", ending="Identity"):
    """Its logits are the means of a picture's channels."""
    model = parse_model(f"""g (float[N,C,H,W] {name}) => (float[N,3] logits) {{
        means = ReduceMean<keepdims = 0>({name}, sides)
        logits = {ending}(means)
    }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.array([2, 3]), "sides"))
    return model


def picture_classifier(*graph, **settings):
    config = {"architectures": ["ViTForImageClassification"], "id2label": dict(enumerate(COLOURS))}
    return {
        "config.json": config | settings,
        "preprocessor_config.json": PROCESSOR,
        "onnx/model.onnx": picture_graph(*graph).SerializeToString(),
    }


def without(files, *names):
    return {name: each for name, each in files.items() if name not in names}


def with_weights(files, name="model.safetensors"):
    """The same model with no graph. No test that takes it gets as far as reading its weights."""
    return without(files, "onnx/model.onnx") | {name: b"weights"}


def text_logits(text, count=3):
    return text_models.tokens(text).sum(axis=0)[:count]


def picture_logits(colour):
    return (np.array(colour) / 255 - MEAN) / STD


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def data_url(content, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
