"""Loads a pretrained model with its own library, running none of the repository's code.

Only a child imports it. The folder holds just the settings, the vocabulary and the safetensors.
"""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import transformers

from trtserve.compiler.export.cached import lack_of_extra
from trtserve.errors import UnsupportedModelError
from trtserve.spec.classes import PretrainedTask

_SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_AUTO_CLASSES = {
    "embed": "AutoModel",
    "rerank": "AutoModelForSequenceClassification",
    "classify": "AutoModelForSequenceClassification",
    "classify pictures": "AutoModelForImageClassification",
}
# By these, settings can have a library read another file, or fetch kernels.
_KEYS_THAT_LOAD = {"transformers_weights", "attn_implementation", "_attn_implementation"}
_KEYS_THAT_LOAD |= {"experts_implementation", "_experts_implementation", "configuration_files"}
_TIMM_KEYS_THAT_LOAD = ("pretrained", "checkpoint", "cache_dir")


def load_tokenizer(folder: Path) -> Any:
    _drop_keys(folder / "tokenizer_config.json", lambda key: key.endswith(("_file", "_files")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedModelError(
            f"its tokenizer, {type(tokenizer).__name__}, is Python code, of which no "
            "tokenizer.json can be made"
        )
    return tokenizer


def load_model(folder: Path, task: PretrainedTask) -> tuple[Any, tuple[str, ...]]:
    """Returns the model in FP32, and any labels that its library has and its files lack."""
    import torch

    torch.load = _refuse_pickle
    settings = _drop_keys(folder / "config.json", _KEYS_THAT_LOAD.__contains__)
    if (index := folder / "model.safetensors.index.json").exists():
        shards = {path.name for path in folder.glob("*.safetensors")}
        if others := set(json.loads(index.read_bytes())["weight_map"].values()) - shards:
            raise UnsupportedModelError(
                f"{index.name} names {min(others)!r:.200}, which isn't one of its safetensors files"
            )
    if "architecture" in settings and task == "classify pictures":
        if importlib.util.find_spec("timm") is None:
            raise lack_of_extra("it is a model of timm")
        if any(key.startswith(_TIMM_KEYS_THAT_LOAD) for key in settings.get("model_args") or ()):
            raise UnsupportedModelError("config.json: its model_args name other weights to load")
        if "model_type" not in settings:
            return _load_with_timm(folder, settings)
    return _load_with_transformers(folder, task), ()


def _load_with_transformers(folder: Path, task: PretrainedTask) -> Any:
    import torch

    config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
    kind, name = getattr(transformers, _AUTO_CLASSES[task]), (config.architectures or [""])[0]
    if task == "embed" and (config.is_encoder_decoder or name.endswith("EncoderModel")):
        kind = transformers.AutoModelForTextEncoding
    model, found = kind.from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        dtype=torch.float32,
        # Plain matrix products, which TensorRT and ONNX Runtime each fuse in their own way.
        attn_implementation="eager",
        output_loading_info=True,
        **_SAFELY,
    )
    # The library fills these with random numbers. An embedding doesn't use the pooler.
    if missing := [x for x in found["missing_keys"] if not (task == "embed" and "pooler" in x)]:
        raise UnsupportedModelError(
            f"its weights lack {len(missing)} of those that a {type(model).__name__} needs, such "
            f"as {min(missing)}. It wasn't trained for this task"
        )
    model.config.use_cache = False
    return model.eval()


def _load_with_timm(folder: Path, settings: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
    import timm

    if settings.get("pretrained_cfg", settings).get("custom_load") == "hf":
        raise UnsupportedModelError("config.json: custom_load: its weights aren't in safetensors")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True).float()
    if model.num_classes != settings.get("num_classes", model.num_classes):
        # timm has then made a random head.
        raise UnsupportedModelError("config.json: its model_args and its num_classes disagree")
    labels: tuple[str, ...] = ()
    if subset := timm.data.infer_imagenet_subset(model):
        names = timm.data.ImageNetInfo(subset)
        labels = tuple(map(names.index_to_description, range(names.num_classes())))
    return model.eval(), labels


def _drop_keys(path: Path, is_dropped: Callable[[str], bool]) -> dict[str, Any]:
    """Replaces a file of settings by a copy without some keys, and returns what is left."""
    if not path.exists():
        return {}
    kept = {key: x for key, x in json.loads(path.read_bytes()).items() if not is_dropped(key)}
    path.unlink()  # it may be a link into the hub's cache
    path.write_text(json.dumps(kept))
    return kept


def _refuse_pickle(*arguments: object, **options: object) -> NoReturn:
    raise UnsupportedModelError("it needs a pickled file, which could run code, and is never read")
