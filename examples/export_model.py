"""Exports a model from the Hugging Face hub to a folder that trtserve serves.

python export_model.py embed sentence-transformers/all-MiniLM-L6-v2 exports/embedder

It needs the packages in export-requirements.txt, and not trtserve. See docs/guide/exporting.md.
"""

import argparse
import sys
from pathlib import Path

import torch
import yaml

BATCH = torch.export.Dim("batch_size")
LENGTH = torch.export.Dim("sequence_length")
SHORT_TOKENS = 64


def write_onnx(module, inputs, axes, output, folder):
    """Examples need at least 2 along each dynamic axis: the exporter takes a 1 to be fixed."""
    torch.onnx.export(
        module.eval(),
        kwargs=inputs,
        f=folder / "model.onnx",
        dynamic_shapes=dict.fromkeys(inputs, axes),
        output_names=[output],
        external_data=False,
        verbose=False,
    )


class OneOutput(torch.nn.Module):
    def __init__(self, transformer, output):
        super().__init__()
        self.transformer, self.output = transformer, output

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.transformer(input_ids, attention_mask=attention_mask, **types)[self.output]


def export_text(model, task, output, folder):
    """trtserve takes the pooling, the length, the prompts and the rest from the saved files."""
    model.save(str(folder), create_model_card=False)
    (folder / "model.safetensors").unlink()  # the graph holds those weights
    transformer, tokenizer = model[0].auto_model, model.tokenizer
    example = tokenizer(["One.", "And a longer one."], padding=True, return_tensors="pt")
    names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in example]
    inputs = {name: example[name] for name in names}
    write_onnx(OneOutput(transformer, output), inputs, {0: BATCH, 1: LENGTH}, output, folder)

    longest = model.max_seq_length
    short = min(SHORT_TOKENS, longest // 2)
    ranges = {
        "short": {"batch_size": [1, 8, 32], "sequence_length": [1, short // 2, short]},
        "long": {
            "batch_size": [1, 4, 8],
            "sequence_length": [short + 1, longest // 2 + 1, longest],
        },
    }
    pad = {"axis": "sequence_length", "values": {"input_ids": tokenizer.pad_token_id}}
    return {
        "text": {"task": task, "truncate": True},
        "batching": {"pad": pad},
        "profiles": [{"name": name, "dims": dims} for name, dims in ranges.items()],
    }


def export_embedder(name, folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    return export_text(model, "embed", "last_hidden_state", folder)


def export_reranker(name, folder):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(name, device="cpu", model_kwargs={"dtype": torch.float32})
    return export_text(model, "rerank", "logits", folder)


def export_classifier(name, folder):
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    data = timm.data.resolve_model_data_config(model)
    if data["crop_mode"] != "center":
        sys.exit(f"{name} crops by '{data['crop_mode']}'; trtserve only crops the centre")
    write_onnx(model, {"x": torch.zeros(2, *data["input_size"])}, {0: BATCH}, "logits", folder)

    image = {
        "size": list(data["input_size"][1:]),
        "resize": "crop",
        "crop_share": data["crop_pct"],
        "interpolation": data["interpolation"],
        "scale": 1 / 255,
        "mean": list(data["mean"]),
        "std": list(data["std"]),
    }
    config = {"images": {"x": image}, "profiles": [{"dims": {"batch_size": [1, 4, 16]}}]}
    if subset := timm.data.infer_imagenet_subset(model):
        info = timm.data.ImageNetInfo(subset)
        labels = (info.index_to_description(index) for index in range(info.num_classes()))
        (folder / "labels.txt").write_text("\n".join(labels) + "\n", "utf-8")
        config["outputs"] = {"logits": {"labels": "labels.txt"}}
    return config


EXPORTERS = {"embed": export_embedder, "rerank": export_reranker, "classify": export_classifier}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=EXPORTERS)
    parser.add_argument("model", help="its name on the hub")
    parser.add_argument("folder", type=Path, help="the model is served under this folder's name")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    try:
        config = EXPORTERS[arguments.task](arguments.model, arguments.folder)
    except (OSError, ValueError) as error:
        sys.exit(f"can't export {arguments.model}: {error}")
    text = yaml.safe_dump(config, default_flow_style=None, sort_keys=False, width=100)
    (arguments.folder / "config.yaml").write_text(text)
    print(f"wrote {arguments.folder}")


if __name__ == "__main__":
    main()
