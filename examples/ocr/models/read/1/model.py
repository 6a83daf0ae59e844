"""The last step: cuts out the lines that the detector found, and has two more engines read them."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from rapidocr import RapidOCR, ch_ppocr_cls, ch_ppocr_rec
from rapidocr.ch_ppocr_det import TextDetector
from rapidocr.ch_ppocr_det.utils import DBPostProcess
from rapidocr.utils.process_img import map_boxes_to_original

BOX_SETTINGS = "thresh box_thresh max_candidates unclip_ratio use_dilation score_mode"


class Engine:
    """Stands in for one of rapidocr's ONNX Runtime sessions, and calls the server's model."""

    def __init__(self, model, output):
        self.model, self.output = model, output

    def __call__(self, crops):
        # One line a call, since the recognizer needs 170 MiB for each of the longest.
        return np.concatenate([self.infer(crop[np.newaxis]) for crop in crops])

    def infer(self, x):
        request = pb_utils.InferenceRequest(
            model_name=self.model,
            inputs=[pb_utils.Tensor("x", x)],
            requested_output_names=[self.output],
        )
        response = request.exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return pb_utils.get_output_tensor_by_name(response, self.output).as_numpy()

    def have_key(self):
        return True  # or rapidocr would download a list of characters

    def get_character_list(self):
        return Path(__file__).with_name("characters.txt").read_text("utf-8").splitlines()


class TritonPythonModel:
    def initialize(self, args):
        # rapidocr makes each session with `get_engine(kind)(settings)`.
        classifier = Engine("classifier", "save_infer_model/scale_0.tmp_1")
        recognizer = Engine("recognizer", "fetch_name_0")
        ch_ppocr_cls.main.get_engine = lambda kind: lambda settings: classifier
        ch_ppocr_rec.main.get_engine = lambda kind: lambda settings: recognizer
        self.ocr = RapidOCR()
        self.find_boxes = DBPostProcess(**{x: self.ocr.cfg.Det[x] for x in BOX_SETTINGS.split()})

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        lines = self.read(inputs["page"], inputs["text_map"], json.loads(inputs["layout"][0]))
        texts, boxes, scores = zip(*lines, strict=True) if lines else ((), (), ())
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("texts", np.array(texts, object)),
                pb_utils.Tensor("boxes", np.array(boxes, np.float32).reshape(-1, 4, 2)),
                pb_utils.Tensor("scores", np.array(scores, np.float32)),
            ]
        )

    def read(self, page, text_map, layout):
        """Returns each line's text, box and score, in reading order."""
        boxes, _ = self.find_boxes(text_map, page.shape[:2])
        if len(boxes) == 0:
            return []
        boxes = TextDetector.sorted_boxes(boxes)
        crops, _ = self.ocr.cls_and_rotate(self.ocr.crop_text_regions(page, boxes))
        found = self.ocr.recognize_txt(crops)
        lines = zip(found.txts, map_boxes_to_original(boxes, *layout), found.scores, strict=True)
        least = self.ocr.text_score
        return [(text, box, score) for text, box, score in lines if text.strip() and score >= least]
