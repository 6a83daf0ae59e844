"""Lists what has been worked out of a model's own files, and from which, for `trtserve check`."""

from trtserve.compiler.compile import CompiledModel
from trtserve.config.images import ImageConfig
from trtserve.repository.classes import settle_classes
from trtserve.repository.discovery.model_files import Fact, inside
from trtserve.repository.discovery.sources import ModelSource, Pretrained
from trtserve.repository.text.model import TextModel
from trtserve.repository.text.settings import CONFIG, DEFAULT
from trtserve.spec.classes import Classes
from trtserve.spec.views import ImageInput

Facts = dict[str, Fact[str]]


def worked_out(
    source: ModelSource, compiled: CompiledModel, text: TextModel | None
) -> dict[str, Facts]:
    """Returns the facts by section, without the sections that the model lacks."""
    view, images = compiled.recipe.view, compiled.recipe.config.images
    sections = {
        "model": source.pretrained and _of_pretrained(source, source.pretrained, compiled),
        "text": text and dict(text.facts),
        **{f"images.{name}": _of_image(images[name], each) for name, each in view.images.items()},
        "classes": view.classes and _of_classes(source, compiled, view.classes),
    }
    return {name: facts for name, facts in sections.items() if facts}


def tokenizer_origin(source: ModelSource, compiled: CompiledModel, text: TextModel) -> str:
    if (
        compiled.export
        and source.pretrained
        and text.tokenizer_location == compiled.export.tokenizer
    ):
        pretrained = source.pretrained
        names = (
            x for x in pretrained.export_files if "safetensors" not in x and x != "config.json"
        )
        first = inside(inside(pretrained.root, pretrained.folder), next(names))
        return f"{first}, as transformers reads it"
    return str(text.tokenizer_location)


def _of_pretrained(source: ModelSource, pretrained: Pretrained, compiled: CompiledModel) -> Facts:
    facts = {"task": Fact[str](pretrained.task, pretrained.task_origin)}
    if not (compiled.export and compiled.export.graph):
        return facts | {"graph": Fact("its own", str(source.location))}
    report, folder = compiled.export.report, inside(pretrained.root, pretrained.folder)
    weights = next(each for each in pretrained.export_files if "safetensors" in each)
    shapes = ", ".join(map(_batch_of, report.shapes))
    return facts | {
        "graph": Fact("exported", f"{inside(folder, weights)}, by {report.libraries}"),
        "error": Fact(f"{report.error:.1e}", f"a comparison with the original at {shapes}"),
    }


def _batch_of(shape: tuple[int, ...]) -> str:
    """Gives texts as rows by tokens, and pictures as their count."""
    return "x".join(map(str, shape)) if len(shape) == 2 else str(shape[0])


def _of_image(config: ImageConfig, image: ImageInput) -> Facts:
    def fact(value: object, *keys: str) -> Fact[str]:
        is_given = any(getattr(config, key) is not None for key in keys)
        own = config.own.origins.get(keys[0], DEFAULT) if config.own else DEFAULT
        return Fact(str(value), CONFIG if is_given else own)

    size = f" to {image.height} x {image.width}" * (image.height > 0)
    facts = {
        "resize": fact(image.resize + size, "resize", "size", "crop_share"),
        "interpolation": fact(image.interpolation, "interpolation"),
    }
    for key in ("mean", "std"):
        if values := getattr(config, key) or getattr(config.own, key, None):
            facts[key] = fact(", ".join(f"{each:g}" for each in values), key)
    return facts


def _of_classes(source: ModelSource, compiled: CompiledModel, classes: Classes) -> Facts:
    labels, activation = settle_classes(source, compiled.export)
    names = f"{len(classes.labels)} names" if classes.labels else "numbered"
    origin = activation.origin if activation else "its number of classes"
    if classes.output in compiled.recipe.file.probability_outputs:
        origin = "its graph, which ends in one"
    usual = "sigmoid" if len(classes.labels) == 1 else "softmax"
    return {
        "labels": Fact(names, labels.origin if labels else DEFAULT),
        "activation": Fact(classes.activation or usual, origin),
    }
