"""Writes the real exports that survey.py puts through the builder, as a model repository.

It runs in an environment with the `export` extra, and keeps what is there already.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RAPIDOCR, SILERO = "rapidocr-onnxruntime==1.4.4", "silero-vad==6.3"
BATCH = [1, 1, 4]


def from_hub(repository, name, target):
    shutil.copyfile(hf_hub_download(repository, name), target)


def from_wheel(requirement, name, target):
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--quiet"]
        subprocess.run([*download, "--dest", folder, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            (member,) = (each for each in wheel.namelist() if each.endswith(name))
            target.write_bytes(wheel.read(member))


def from_torch(kind, repository, inputs, outputs, target, *, dynamo, opset=None):
    """`inputs` gives each one's example shape, and the names of its dynamic axes by place."""
    import torch
    import transformers

    model = getattr(transformers, kind).from_pretrained(repository).eval()
    if kind == "WhisperModel":
        model = model.encoder

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            result = self.model(**dict(zip(inputs, tensors, strict=True)))
            return tuple(result[name] for name in outputs)

    examples = tuple(
        torch.ones(shape, dtype=torch.int64 if name.endswith(("ids", "mask")) else torch.float32)
        for name, (shape, _) in inputs.items()
    )
    axes = {name: named for name, (_, named) in inputs.items()}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
        options["opset_version"] = opset
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    names = {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(Exported().eval(), examples, target, dynamo=dynamo, **names, **options)


def dims(**ranges):
    return {"profiles": [{"dims": ranges}]}


def shapes(**inputs):
    points = ("min", "opt", "max")
    given = {name: dict(zip(points, each, strict=True)) for name, each in inputs.items()}
    return {"profiles": [{"shapes": given}]}


SILERO_RANGES = shapes(
    input=([1, 576], [1, 576], [4, 576]), state=([2, 1, 128], [2, 1, 128], [2, 4, 128])
)
# By name: what writes the file, and the config that a user would give it.
EXPORTS = {
    "piper": (
        partial(from_hub, "rhasspy/piper-voices", PIPER_VOICE),
        dims(batch_size=1, phonemes=[1, 32, 128]),
    ),
    "rapidocr-det": (
        partial(from_wheel, RAPIDOCR, "det_infer.onnx"),
        shapes(x=([1, 3, 32, 32], [1, 3, 480, 640], [2, 3, 960, 1280])),
    ),
    "rapidocr-cls": (
        partial(from_wheel, RAPIDOCR, "cls_infer.onnx"),
        shapes(x=([1, 3, 48, 192], [6, 3, 48, 192], [6, 3, 48, 192])),
    ),
    "rapidocr-rec": (
        partial(from_wheel, RAPIDOCR, "rec_infer.onnx"),
        shapes(x=([1, 3, 48, 32], [6, 3, 48, 320], [6, 3, 48, 1280])),
    ),
    "silero-vad": (partial(from_wheel, SILERO, "silero_vad.onnx"), SILERO_RANGES),
    "silero-vad-16k": (partial(from_wheel, SILERO, "silero_vad_16k_op15.onnx"), SILERO_RANGES),
}
for exporter in ("torchscript", "dynamo"):
    export = partial(from_torch, dynamo=exporter == "dynamo")
    audio = {"input_values": ([2, 16000], {0: "batch", 1: "samples"})}
    features = {"input_features": ([2, 80, 3000], {0: "batch"})}
    picture = {"pixel_values": ([2, 3, 256, 320], {0: "batch", 2: "height", 3: "width"})}
    tokens = dict.fromkeys(("input_ids", "attention_mask"), ([2, 16], {0: "batch", 1: "length"}))
    hidden, boxes = ["last_hidden_state"], ["logits", "pred_boxes"]
    EXPORTS |= {
        f"whisper-encoder-{exporter}": (
            partial(export, "WhisperModel", "openai/whisper-tiny", features, hidden),
            dims(batch=BATCH),
        ),
        f"minilm-{exporter}": (
            partial(export, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2", tokens, hidden),
            dims(batch=BATCH, length=[1, 32, 256]),
        ),
        f"wav2vec2-{exporter}": (
            partial(export, "AutoModelForCTC", "facebook/wav2vec2-base-960h", audio, ["logits"]),
            dims(batch=BATCH, samples=[4000, 16000, 160000]),
        ),
        f"detr-{exporter}": (
            partial(export, "DetrForObjectDetection", "facebook/detr-resnet-50", picture, boxes),
            dims(batch=BATCH, height=[224, 480, 800], width=[224, 640, 1088]),
        ),
    }
# From opset 23 on, that exporter writes attention as one node.
EXPORTS["minilm-dynamo-opset23"] = (
    partial(EXPORTS["minilm-dynamo"][0], opset=23),
    EXPORTS["minilm-dynamo"][1],
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {', '.join(EXPORTS)}")
    arguments = parser.parse_args()
    for name in arguments.names or EXPORTS:
        write, config = EXPORTS[name]
        target = arguments.folder / name / "1" / "model.onnx"
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.parents[1] / "config.yaml").write_text(json.dumps(config))
        if not target.exists():
            print(f"writing {name}", flush=True)
            write(target.with_suffix(".partial"))
            target.with_suffix(".partial").rename(target)


if __name__ == "__main__":
    main()
