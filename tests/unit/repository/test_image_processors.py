"""A model's own files say how its pictures are prepared. tests/reference has their libraries."""

import json
import os

import numpy as np
import pytest
from PIL import Image

from tests.support.harness import write_model
from tests.support.listening import listening
from tests.support.local_hub import local_hub
from tests.support.pictures import as_text, echo, encoded, noise, refusal, send, send_file
from trtserve.cli.check import check
from trtserve.errors import TrtserveError
from trtserve.repository.discovery.hub import HubFile
from trtserve.repository.images.processor import read_preprocessing

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NUMBERS = {"do_normalize": True, "do_resize": True, "image_mean": MEAN, "image_std": STD}
# In the form that microsoft/resnet-50 has, with a smaller size.
RESNET = NUMBERS | {
    "feature_extractor_type": "ConvNextFeatureExtractor",
    "crop_pct": 0.875,
    "resample": 3,
    "size": 14,
}
DETR = {"image_processor_type": "DetrImageProcessor", "size": 12, "max_size": 20}
TIMM = {"pretrained_cfg": {"input_size": [3, 14, 14], "crop_pct": 0.875}}
MASKED = """g (float[N,3,H,W] x, int64[N,H,W] pixel_mask) => (float[N,3,H,W] y, int64[N,H,W] z) {
    y = Identity(x)
    z = Identity(pixel_mask)
}"""
PHOTO = noise(47, 30)
NAME = "preprocessor_config.json"


def normalised(picture, mean=MEAN, std=STD):
    return ((np.asarray(picture) / 255 - mean) / std).transpose(2, 0, 1)


def cropped(left=5, resampling=Image.BICUBIC):
    return PHOTO.resize((25, 16), resampling).crop((left, 1, left + 14, 15))


# By model: its files, its entry under `images`, and the tensor that PHOTO becomes.
CASES = {
    "beside": ({f"1/{NAME}": RESNET}, {}, normalised(cropped())),
    "above": ({NAME: RESNET}, {}, normalised(cropped())),
    "nested": (
        {"processor_config.json": {"image_processor": RESNET}, NAME: DETR},
        {},
        normalised(cropped()),
    ),
    "by_type": (
        {NAME: NUMBERS | {"size": 14}, "config.json": {"model_type": "resnet"}},
        {},
        normalised(cropped()),
    ),
    "unnamed": (
        {NAME: NUMBERS | {"size": 14}},
        {},
        normalised(PHOTO.resize((14, 14), Image.BILINEAR)),
    ),
    "timm": ({"config.json": TIMM}, {}, normalised(cropped(left=6))),
    "flipped": (
        {NAME: {"image_processor_type": "MobileViTImageProcessor", "size": 16, "crop_size": 14}},
        {},
        normalised(cropped(), 0, 1)[::-1],
    ),
    "own_mean": ({NAME: RESNET}, {"mean": 0}, normalised(cropped(), 0)),
    "own_filter": (
        {NAME: RESNET},
        {"interpolation": "nearest", "resize": "crop"},
        normalised(cropped(resampling=Image.NEAREST)),
    ),
    "own_resize": ({NAME: RESNET}, {"resize": "stretch"}, normalised(PHOTO.resize((14, 14)))),
    "own_size": ({NAME: RESNET | {"size": 28}}, {"size": 14}, normalised(cropped())),
    "own_steps": (
        {NAME: {"image_processor_type": "DonutImageProcessor", "resample": 3}},
        {"resize": "stretch", "size": 14, "mean": MEAN, "std": STD},
        normalised(PHOTO.resize((14, 14))),
    ),
    "unread": (
        {NAME: "{"},
        {"use_model_files": False, "size": 14},
        normalised(PHOTO.resize((14, 14), Image.BILINEAR), 0, 1),
    ),
}


def add(folder, name, files, image=None, graph=None, **config):
    write_model(folder, name, graph or echo("N,3,H,W"), {"images": {"x": image}, **config})
    for path, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name / path).write_text(text)


def outputs(response):
    assert response.status_code == 200, response.text
    return [np.reshape(each["data"], each["shape"]) for each in response.json()["outputs"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (files, image, _) in CASES.items():
        add(folder, name, files, image)
    add(folder, "detr", {NAME: DETR}, graph=MASKED)
    add(folder, "unpadded", {NAME: DETR | {"do_pad": False}})
    add(folder, "edited", {NAME: RESNET})
    add(folder / "export", "onnx", {})
    (folder / "export/onnx/1/model.onnx").rename(folder / "export/onnx/model.onnx")
    (folder / "export/onnx/config.yaml").unlink()
    (folder / "export/config.yaml").write_text("source: onnx/model.onnx\nimages: {x: {}}")
    (folder / "export" / NAME).write_text(json.dumps(RESNET))
    with listening(folder, tmp_path_factory.mktemp("cache"), load="on-demand") as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize("model", [*CASES, "export"])
def test_a_picture_follows_the_files_and_then_the_config(server, model):
    (got,) = outputs(send_file(server, model, encoded(PHOTO)))
    assert got[0] == pytest.approx(CASES.get(model, CASES["above"])[2], abs=1e-5)


def test_each_picture_gets_its_own_size_and_a_request_is_padded_under_a_mask(server):
    wide, tall = noise(60, 20), noise(20, 25)
    pixels, mask = outputs(send_file(server, "detr", encoded(tall)))
    assert pixels[0] == pytest.approx(normalised(tall.resize((12, 15), Image.BILINEAR)), abs=1e-5)
    assert (mask.shape, mask.all()) == ((1, 15, 12), True)

    files = as_text(encoded(wide), encoded(tall))
    expected = np.zeros((2, 3, 15, 20))
    expected[0, :, :7] = normalised(wide.resize((20, 7), Image.BILINEAR))
    expected[1, :, :, :12] = pixels[0]
    pixels, mask = outputs(send(server, "detr", files))
    assert pixels == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(mask, expected[:, 0] != 0)
    status, error = refusal(send(server, "unpadded", files))
    assert (status, "resized to different sizes" in error) == (400, True)


def test_a_load_call_sees_an_edited_file(server):
    assert outputs(send_file(server, "edited", encoded(PHOTO)))[0].shape == (1, 3, 14, 14)
    (server.folder / "edited" / NAME).write_text(json.dumps(RESNET | {"size": 7}))
    server.http.post("/v2/repository/models/edited/load").raise_for_status()
    assert outputs(send_file(server, "edited", encoded(PHOTO)))[0].shape == (1, 3, 7, 7)


@pytest.mark.parametrize(
    ("files", "settings", "fault"),
    [
        ({NAME: "{"}, {}, f"{NAME}: is not valid JSON"),
        ({NAME: RESNET | {"resample": 9}}, {}, "resample: got 9"),
        ({NAME: RESNET | {"image_std": [0, 1, 1]}}, {}, "image_std: got [0, 1, 1]"),
        ({NAME: RESNET | {"size": "big"}}, {}, "size: got 'big'"),
        ({NAME: RESNET | {"do_thumbnail": True}}, {}, "do_thumbnail: isn't a step"),
        ({NAME: {"image_processor_type": "DonutImageProcessor"}}, {}, "'DonutImageProcessor'"),
        ({NAME: NUMBERS, "config.json": {"model_type": "nougat"}}, {}, "model_type: the steps"),
        ({NAME: NUMBERS | {"size": 8, "crop_pct": 0.9}}, {}, "crop_pct: its meaning depends"),
        ({NAME: DETR | {"size": {"min_pixels": 9}}}, {}, "size: has the keys ['min_pixels']"),
        ({"config.json": {"pretrained_cfg": {"crop_mode": "rrc"}}}, {}, "crop_mode: got 'rrc'"),
        ({NAME: RESNET}, {"graph": echo()}, "makes pictures of [14, 14]"),
        ({NAME: DETR}, {"graph": echo()}, "gives each picture a size of its own"),
        (
            {NAME: RESNET},
            {"options": {"fuse_preprocess": {"x": {"scale": "1/255"}}}},
            "gives the mean [0.485, 0.456, 0.406], and options.fuse_preprocess has none",
        ),
    ],
    ids=range(13),
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, capsys, files, settings, fault):
    add(tmp_path, "m", files, **settings)
    assert not check(str(tmp_path), {}, os.environ, as_json=True)
    assert fault in json.loads(capsys.readouterr().out)["error"]


def test_each_fact_has_its_origin(tmp_path):
    assert read_preprocessing([tmp_path]) is None
    (tmp_path / NAME).write_text(json.dumps(NUMBERS | {"size": 224}))
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    origins = read_preprocessing([tmp_path]).origins
    assert origins["kind"] == f"{tmp_path / 'config.json'}: model_type"
    assert origins["mean"] == f"{tmp_path / NAME}: image_mean"
    assert origins["interpolation"] == "ViTImageProcessor's default"


def test_a_hub_model_follows_its_repository_and_never_guesses(tmp_path, monkeypatch):
    model = write_model(tmp_path, "m", echo("N,3,H,W")).read_bytes()
    with local_hub(monkeypatch, tmp_path / "hf") as hub:
        hub.push({"onnx/model.onnx": model, NAME: json.dumps(RESNET).encode()})
        source, hub.broken_paths = "hf://owner/repo/onnx/model.onnx", {NAME}
        with pytest.raises(TrtserveError, match=f"{NAME}: can't be downloaded"):
            read_preprocessing([HubFile.parse(source).at(".")])
        hub.broken_paths = set()
        (tmp_path / "m/config.yaml").write_text(f"source: {source}\nimages: {{x: }}")
        with listening(tmp_path / "m", tmp_path / "cache") as server:
            (got,) = outputs(send_file(server, "m", encoded(PHOTO)))
    assert got[0] == pytest.approx(normalised(cropped()), abs=1e-5)
