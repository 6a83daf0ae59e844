"""Completes the repository in models/ from the installed rapidocr wheel."""

import os
from importlib.resources import files
from pathlib import Path

MODELS = Path(__file__).parent / "models"
ENGINES = {
    "detector": "PP-OCRv6_det_small.onnx",
    "classifier": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "recognizer": "PP-OCRv6_rec_small.onnx",
}


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    for name, filename in ENGINES.items():
        link = MODELS / name / "1/model.onnx"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(files("rapidocr") / "models" / filename, link.parent))

    # The recognizer gives numbers, and its file says which character each stands for.
    recognizer = onnxruntime.InferenceSession(MODELS / "recognizer/1/model.onnx")
    characters = recognizer.get_modelmeta().custom_metadata_map["character"]
    (MODELS / "read/1/characters.txt").write_text(characters, encoding="utf-8")


if __name__ == "__main__":
    main()
