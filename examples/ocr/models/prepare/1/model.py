"""The first step: decodes a picture's file, and scales it for the detector."""

import io
import json

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps
from rapidocr import RapidOCR
from rapidocr.ch_ppocr_det.utils import DetPreProcess
from rapidocr.utils.process_img import apply_vertical_padding

FORMATS = ["PNG", "JPEG", "WEBP", "BMP", "TIFF"]
MAX_PIXELS = 40_000_000
# rapidocr enlarges a narrow picture until its shorter side is 736 pixels. A wide one it pads first.
MAX_TALLNESS, MAX_WIDENESS = 8, 60


def decode(data):
    """Returns the picture, upright. Its size is checked before any pixel is decoded."""
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    if picture.width * picture.height > MAX_PIXELS:
        raise ValueError(f"it has {picture.width}x{picture.height} pixels, over {MAX_PIXELS:,}")
    if picture.mode.startswith(("I", "F")):
        raise ValueError("it has more than 8 bits a channel")
    picture = ImageOps.exif_transpose(picture)
    width, height = picture.size
    if height > MAX_TALLNESS * width or width > MAX_WIDENESS * height:
        raise ValueError(f"it has {width}x{height} pixels, which is too thin")
    return picture


class TritonPythonModel:
    def initialize(self, args):
        self.ocr = RapidOCR()  # It loads a model only when it needs one, and here it never does.
        settings = self.ocr.cfg.Det
        self.to_pixels = DetPreProcess(
            settings.limit_side_len, settings.limit_type, settings.mean, settings.std
        )

    def execute(self, requests):
        return [self.prepare(request) for request in requests]

    def prepare(self, request):
        (data,) = pb_utils.get_input_tensor_by_name(request, "picture").as_numpy()
        try:
            picture = self.ocr.load_img(decode(data))
        except Exception as error:  # Decoders raise all sorts, for a damaged file.
            message = f"can't read the picture: {error}"
            # With this code the caller gets a 400.
            refusal = pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=refusal)

        page, changes = self.ocr.preprocess_img(picture)
        page, changes = apply_vertical_padding(
            page, changes, self.ocr.width_height_ratio, self.ocr.min_height
        )
        layout = json.dumps([changes, *picture.shape[:2]])
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("page", page),
                pb_utils.Tensor("layout", np.array([layout], object)),
                pb_utils.Tensor("pixels", self.to_pixels(page)),
            ]
        )
