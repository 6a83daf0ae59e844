"""Tiny random models of many architectures, saved by their libraries and served with no config."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import libraries

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"intermediate_size": 32, "max_position_embeddings": 66, "initializer_range": 0.3}
BERT, ROBERTA = "google-bert/bert-base-cased", "FacebookAI/roberta-base"
GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
THREE = {"id2label": dict(enumerate(("cold", "mild", "hot")))}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
BART = {f"{x}_{y}": 2 for x in ("encoder", "decoder") for y in ("layers", "attention_heads")}
BART |= {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3}
RELATIVE = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
# For each: the comparison, the model's type, whose tokenizer it has, and its settings.
TEXT_MODELS = {
    "albert": (libraries.embeddings, "albert", BERT, TEXT | {"embedding_size": 8}),
    "modernbert": (libraries.embeddings, "modernbert", BERT, TEXT | {"local_attention": 8}),
    "qwen3": (libraries.embeddings, "qwen3", GPT2, DECODER),
    "t5": (libraries.embeddings, "t5", T5, {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2}),
    "electra": (libraries.relevance, "electra", BERT, TEXT | {"num_labels": 1}),
    "xlm-roberta": (
        libraries.relevance,
        "xlm-roberta",
        "FacebookAI/xlm-roberta-base",
        TEXT | {"num_labels": 1, "type_vocab_size": 1},
    ),
    "deberta": (libraries.text_classes, "deberta-v2", BERT, TEXT | THREE | RELATIVE),
    "bart": (libraries.text_classes, "bart", ROBERTA, BART | THREE),
    "several-labels": (
        libraries.text_classes,
        "roberta",
        ROBERTA,
        TEXT | THREE | {"problem_type": "multi_label_classification", "type_vocab_size": 1},
    ),
    "regression": (
        libraries.text_classes,
        "bert",
        BERT,
        TEXT | {"id2label": {0: "stars"}, "problem_type": "regression"},
    ),
}
STAGES = {"depths": [1, 1], "initializer_range": 0.3}
# For each: its processor, and its settings.
PICTURE_MODELS = {
    "convnext": ("ConvNext", STAGES | {"num_stages": 2, "hidden_sizes": [8, 16]}),
    "swin": ("ViT", STAGES | {"embed_dim": 8, "num_heads": [1, 2]}),
    "deit": (
        "DeiT",
        SIZES | {"architectures": [], "intermediate_size": 32, "initializer_range": 0.3},
    ),
    "mobilenet_v2": ("MobileNetV2", {"depth_multiplier": 0.35, "initializer_range": 0.2}),
}
TIMM_MODELS = ("test_vit", "test_efficientnet", "test_convnext")


def save_text_model(folder, compare, kind, tokenizer_name, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=64)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(kind, **settings | ids)
    is_embedder = compare is libraries.embeddings
    auto = (
        transformers.AutoModel if is_embedder else transformers.AutoModelForSequenceClassification
    )
    # As most are stored today, so that widening them is tried too.
    auto.from_config(config).to(torch.bfloat16).save_pretrained(folder, max_shard_size="500kB")
    tokenizer.save_pretrained(folder)
    if is_embedder:
        first = modules.Transformer(str(folder), max_seq_length=64)
        mode = "lasttoken" if kind == "qwen3" else "cls"
        steps = [first, modules.Pooling(16, mode), modules.Dense(16, 8), modules.Normalize()]
        for path in folder.glob("model*"):
            path.unlink()
        SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)
    if kind == "qwen3":  # its tokenizer adds no token, and an empty text would have none
        settings = json.loads((path := folder / "config_sentence_transformers.json").read_text())
        path.write_text(
            json.dumps(settings | {"prompts": {"a": "Text: "}, "default_prompt_name": "a"})
        )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    for name, each in TEXT_MODELS.items():
        save_text_model(folder / name, *each)
    for name, (processor, settings) in PICTURE_MODELS.items():
        config = transformers.AutoConfig.for_model(name, **settings | THREE)
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained(
            folder / name
        )
        getattr(transformers, f"{processor}ImageProcessor")().save_pretrained(folder / name)
    for name in TIMM_MODELS:
        model, settings = timm.create_model(name, num_classes=3), {"label_names": list("abc")}
        timm.models.save_for_hf(model, folder / name, settings, safe_serialization=True)
    return folder


@pytest.fixture(scope="module")
def own_server(serve, folder):
    with serve(folder) as server:
        yield server


@pytest.mark.parametrize("name", [*TEXT_MODELS, *PICTURE_MODELS, *TIMM_MODELS])
def test_it_answers_as_its_own_library_does(own_server, folder, note_worst, name):
    compare = libraries.timm_classes if name in TIMM_MODELS else libraries.picture_classes
    compare = TEXT_MODELS[name][0] if name in TEXT_MODELS else compare
    got, expected = compare(own_server, name, str(folder / name))
    note_worst("tiny pretrained models: difference", np.abs(got - expected).max())
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=0)
