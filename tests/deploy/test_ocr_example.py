"""examples/ocr, installed by its rule in the Makefile, reads what rapidocr itself reads."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from tritonclient.utils import InferenceServerException

from tests.support.harness import run_command, serving
from tests.support.paths import ROOT

ENGINES = ("detector", "classifier", "recognizer")
LIBRARY = """
import json, sys, rapidocr
results = map(rapidocr.RapidOCR(), sys.argv[1:])
print(json.dumps([[x.txts, x.boxes.tolist(), x.scores] for x in results]))
"""


def picture(size, text="", mode="RGB", angle=0):
    image = Image.new(mode, size, "white")
    if text:
        font = ImageFont.load_default(size=48)
        ImageDraw.Draw(image).text((30, 30), text, fill="black", font=font, spacing=40)
    image.rotate(angle).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PICTURES = {
    "upside_down": picture((700, 600), "The first line\nand then the second", angle=180),
    "scaled_and_padded": picture((2400, 200), "One line on a long strip", mode="L"),
    "largest": picture((2000, 250), "All that the detector takes"),
}


def read(server, data):
    outputs, _ = server.infer("ocr", {"picture": np.array([data], object)})
    return [text.decode() for text in outputs["texts"]], outputs["boxes"], outputs["scores"]


@pytest.fixture(scope="module")
def folder(package_index, program, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    made = shutil.ignore_patterns(".venv", "*.onnx", "characters.txt")
    shutil.copytree(ROOT / "examples/ocr", root / "examples/ocr", ignore=made)
    make = [program("make", "Debian's make"), "-f", ROOT / "Makefile", f"PYTHON={sys.executable}"]
    subprocess.run([*make, "examples/ocr/.venv/.assembled"], cwd=root, check=True)
    return root / "examples/ocr"


@pytest.fixture(scope="module")
def expected(folder):
    for name, data in PICTURES.items():
        (folder / name).write_bytes(data)
    command = [folder / ".venv/bin/python", "-c", LIBRARY, *PICTURES]
    return dict(
        zip(PICTURES, json.loads(subprocess.check_output(command, cwd=folder)), strict=True)
    )


@pytest.fixture(scope="module")
def server(folder):
    """It has the least memory that `plan` allows, in which the engines don't all fit."""
    plan = json.loads(run_command("plan", folder / "models", "--json").stdout)
    (ocr,) = (each for each in plan["pipelines"] if each["model"] == "ocr")
    assert ocr["least_bytes"] < ocr["resident_bytes"]
    flags = "--load", "on-demand", "--memory-budget", f"{ocr['least_bytes']}B"
    with serving(folder / "models", *flags) as server:
        yield server


def test_it_reads_what_the_library_reads_while_its_engines_evict_each_other(server, expected):
    for name, data in PICTURES.items():
        texts, boxes, scores = read(server, data)
        assert texts == expected[name][0]
        np.testing.assert_allclose(boxes, expected[name][1], atol=0.01)
        np.testing.assert_allclose(scores, expected[name][2], atol=0.001)
    assert sum(server.metric("model_evictions_total", model=name) for name in ENGINES) > 0


def test_the_client_reads_its_own_page(folder, server):
    command = [folder / ".venv/bin/python", folder / "client.py", "--url", server.url]
    output = subprocess.check_output(command, text=True)
    assert "Reading a page on the server" in output
    assert "rapidocr itself reads the same 7 lines" in output


def test_a_picture_with_no_text_gets_empty_outputs(server):
    texts, boxes, scores = read(server, picture((200, 200)))
    assert (texts, boxes.shape, scores.shape) == ([], (0, 4, 2), (0,))


@pytest.mark.parametrize(
    ("make_data", "reason"),
    [
        (lambda: b"not a picture", "it is none of PNG, JPEG"),
        (lambda: PICTURES["largest"][:2000], "image file is truncated"),
        (lambda: picture((7000, 7000), mode="1"), "it has 7000x7000 pixels, over 40,000,000"),
        (lambda: picture((2, 2000)), "it has 2x2000 pixels, which is too thin"),
        (lambda: picture((50, 50), mode="I;16"), "it has more than 8 bits a channel"),
    ],
    ids=["text", "truncated", "huge", "thin", "deep"],
)
def test_what_it_cannot_read_is_refused(server, make_data, reason):
    with pytest.raises(InferenceServerException, match=f"can't read the picture: {reason}") as got:
        read(server, make_data())
    assert got.value.status() == "400"
