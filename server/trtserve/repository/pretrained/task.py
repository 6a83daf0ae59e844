"""Works out what a pretrained model is for, from its files. Its name is never looked at."""

import re

from trtserve.errors import UnsupportedModelError
from trtserve.repository.classes import read_labels
from trtserve.repository.discovery.model_files import Fact, JsonObject
from trtserve.repository.pretrained.layout import Layout
from trtserve.repository.text.modules import MODULES_NAME
from trtserve.spec.classes import PretrainedTask

_SERVED = "embeddings, reranking, and the classification of text and of pictures"
# By what the name of a class of transformers has in it. The first that matches counts.
_OTHER_TASKS = {
    "CausalLM|LMHead|ConditionalGeneration|EncoderDecoder|MarianMT": "text generation",
    "MaskedLM|PreTraining": "filling in masked words",
    "TokenClassification": "labelling each token",
    "QuestionAnswering": "answering questions",
    "ObjectDetection": "object detection",
    "Segmentation": "segmentation",
    "CTC|Audio": "speech",
}


def read_task(layout: Layout, model: JsonObject) -> Fact[PretrainedTask]:
    """Returns its task, or raises if that isn't served. `model` is its config.json."""
    sentence = layout.read("config_sentence_transformers.json")
    kind, name = sentence.get("model_type", str), architecture(model)
    if "config_setfit.json" in layout.paths or "model_head.pkl" in layout.paths:
        raise _refusal(
            layout, "is a SetFit classifier, whose head is a pickle, which could run code"
        )
    if kind not in (None, "SentenceTransformer", "CrossEncoder"):
        raise _refusal(layout, f"is a {kind:.80}, by {sentence.origin}")
    is_scorer = kind == "CrossEncoder" or name.endswith("ForSequenceClassification")
    if MODULES_NAME in layout.paths and kind != "CrossEncoder":
        return Fact("embed", str(layout.at(MODULES_NAME)))
    origin = f"{model.origin}: architectures"
    if is_timm(model):
        settings = model.section("pretrained_cfg")
        if 0 in (model.raw("num_classes"), model.raw("num_classes") or settings.raw("num_classes")):
            raise _refusal(layout, "gives a picture's features, and no classes")
        return Fact("classify pictures", f"{model.origin}: architecture")
    if is_scorer:
        labels = read_labels(model)
        names = labels.value if labels else ("LABEL_0",) * (model.get("num_labels", int) or 2)
        # One score with no name of its own is a pair's relevance.
        is_reranker = len(names) == 1 and (kind == "CrossEncoder" or names[0] == "LABEL_0")
        return Fact("rerank" if is_reranker else "classify", f"{origin}, and its number of labels")
    if "ForImageClassification" in name:
        return Fact("classify pictures", origin)
    for pattern, task in _OTHER_TASKS.items():
        if re.search(pattern, name):
            raise _refusal(layout, f"is a {name:.80}, for {task}")
    has_processor = any(each.endswith("processor_config.json") for each in layout.names_in("."))
    is_bare = re.fullmatch(r"(?!.*[a-z\d]For[A-Z]).+Model", name)
    if is_bare and not (has_processor or model.raw("is_encoder_decoder")):
        return Fact("embed", origin)
    raise _refusal(layout, f"is a {name:.80}" if name else "doesn't say what it is for")


def architecture(model: JsonObject) -> str:
    return str(next(iter(model.get("architectures", list) or ()), ""))


def is_timm(model: JsonObject) -> bool:
    return bool(
        model.raw("architecture") and (model.raw("pretrained_cfg") or model.raw("input_size"))
    )


def _refusal(layout: Layout, what: str) -> UnsupportedModelError:
    text = f"{layout.root}: {what}. The tasks that are served are {_SERVED}"
    if graph := layout.full_precision_graph("."):
        text += f". To send it tensors, name its file: {layout.at(graph)}"
    elif layout.tokenizer_files(".") and layout.weights("."):
        text += ". To embed text with it all the same, put `text: {task: embed}` in its config"
    return UnsupportedModelError(text)
