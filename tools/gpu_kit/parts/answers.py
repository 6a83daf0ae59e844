"""The server's checks of batching and padding, over networks that PyTorch runs on tensor cores.

Each network is judged as a prebuilt plan is: by trials alone, with FP32 inputs and outputs
whatever it computes in.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpu_kit.findings import WHOLE_PART
from gpu_kit.parts import is_rehearsal
from trtserve.backends.contract import Description, ModelFile
from trtserve.compiler.resolve.config import as_served
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.profiler.checks.batching import check_batching
from trtserve.profiler.checks.padding import check_padding
from trtserve.spec.profiles import AxisRange
from trtserve.spec.tensors import Axis, Sample, Signature, TensorSpec


@dataclass(frozen=True)
class Faults:
    mean_share: float = 0  # of the batch's mean, mixed into each row halfway through the network
    leak_share: float = 0  # of the row before, likewise
    ignores_mask: bool = False


_MOST_ROWS = 32
_TOKEN_COUNT = 30522
_AS_ON_TENSORRT = {"least_tolerance": 0, "checks_values": False, "has_tensor_cores": True}
_SPOILT = {
    "mixed with the batch's mean": Faults(mean_share=0.5),
    "leaking a tenth into the next row": Faults(leak_share=0.1),
}
_FAINT_LEAKS = (3e-2, 1e-2, 3e-3, 1e-3)
_LEAST_ROUNDING = 2e-5  # FP32's own is far below this, and TF32's above
_RANDOM = np.random.default_rng(0)


def _spec(name, datatype, *sizes):
    return TensorSpec(name, datatype, tuple(Axis(size) for size in sizes))


def _recipe(inputs, outputs, profiles, **config):
    """A profile gives the (min, opt, max) of each axis, which all the inputs share."""
    ranges = tuple(
        {x.name: tuple(AxisRange(*y) for y in axes) for x in inputs} for axes in profiles
    )
    plan = Description(Signature(tuple(inputs), tuple(outputs)), ranges, (None,) * len(ranges))
    file = ModelFile(Path("seeded.plan"), Signature((), ()), (), {}, is_prebuilt=True)
    return as_served(file, ModelConfig.model_validate(config), ServerConfig(), plan)


def text_model(width):
    """Its recipe and some samples. The profiles are those of the README's model."""
    names = ("input_ids", "attention_mask")
    recipe = _recipe(
        [_spec(name, "INT64", None, None) for name in names],
        [_spec("last_hidden_state", "FP32", None, None, width)],
        [
            [(1, 1, 32), (1, 8, 16)],
            [(1, 4, 8), (17, 32, 64)],
            [(1, 4, 8), (65, 128, 128)],
            [(1, 1, 4), (129, 256, 512)],
        ],
        axes={name: ["rows", "length"] for name in names},
        batching={"pad": {"axis": "length"}},
    )
    texts = _RANDOM.integers(1000, _TOKEN_COUNT, (3, 1, 12))
    samples = [Sample(dict(zip(names, (x, np.ones_like(x)), strict=True)), 0) for x in texts]
    return recipe, samples


def image_model(side):
    shape = (3, side, side)
    recipe = _recipe(
        [_spec("pixels", "FP32", None, *shape)],
        [_spec("logits", "FP32", None, 1000), _spec("label", "INT64", None)],
        [[(1, 8, _MOST_ROWS), *((size,) * 3 for size in shape)]],
    )
    # Each has a colour and a contrast of its own: plain noise would all look alike to the network.
    pictures = [
        _RANDOM.normal(_RANDOM.normal(size=(3, 1, 1)), contrast, (1, *shape)).astype(np.float32)
        for contrast in (0.5, 1, 1.5)
    ]
    return recipe, [Sample({"pixels": each}, 0) for each in pictures]


class Subject:
    """A model as the checks see it. `compute` takes faults and inputs."""

    def __init__(self, recipe, samples, compute):
        self.recipe, self._samples, self._compute = recipe, samples, compute

    def batching(self, faults):
        run = self._run_with(faults)
        return check_batching(self.recipe, self._samples, _MOST_ROWS, run, **_AS_ON_TENSORRT)

    def padding(self, faults):
        return check_padding(self.recipe, self._samples, self._run_with(faults), **_AS_ON_TENSORRT)

    def first_answer(self, batch_rows):
        """The first sample's first output, from a batch of that many copies."""
        inputs = {name: x.repeat(batch_rows, 0) for name, x in self._samples[0].inputs.items()}
        return next(iter(self._compute(Faults(), inputs).values()))[0].astype(np.float64)

    def _run_with(self, faults):
        return lambda profile, inputs: self._compute(faults, inputs)


def _distance(expected, found):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def judge(findings, title, subject):
    verdict = subject.batching(Faults())
    findings.check(f"{title} keeps batching", verdict.enabled, verdict.reason)
    for name, faults in _SPOILT.items():
        verdict = subject.batching(faults)
        findings.check(f"{title}, {name}, loses batching", not verdict.enabled, verdict.reason)
    if subject.recipe.padding:
        verdict = subject.padding(Faults())
        findings.check(f"{title} keeps padding", verdict.enabled, verdict.reason)
        verdict = subject.padding(Faults(ignores_mask=True))
        name = f"{title}, ignoring its mask, loses padding"
        findings.check(name, not verdict.enabled, verdict.reason)


def _measure_noise(findings, title, subject, exact):
    """A pass says nothing of tensor cores unless they were seen to round."""
    alone = subject.first_answer(1)
    answers = {rows: subject.first_answer(rows) for rows in (1, 3, _MOST_ROWS)}
    figures = {f"alone_against_{rows}_rows": _distance(alone, x) for rows, x in answers.items()}
    figures["against_fp32"] = max(_distance(exact, x) for x in answers.values())
    if figures["against_fp32"] < _LEAST_ROUNDING:
        findings.skip(f"{title} rounds", "it computed in full FP32, so tensor cores weren't tested")
    else:
        findings.measure(f"{title} rounds", "relative L2 errors", **figures)


def check_networks(findings):
    import torch

    from gpu_kit.parts.networks import ResNet, Transformer, in_precision

    if not (is_rehearsal() or torch.cuda.is_available()):
        findings.skip(WHOLE_PART, f"PyTorch {torch.__version__} can't use this GPU")
        return
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    device = "cpu" if is_rehearsal() else "cuda"
    transformer = Transformer(_TOKEN_COUNT, is_small=is_rehearsal()).to(device)
    resnet = ResNet(is_small=is_rehearsal()).to(device)
    resnet.calibrate(Faults())
    subjects = {}
    for kind, network, model in (
        ("transformer", transformer, text_model(transformer.tokens.embedding_dim)),
        ("ResNet", resnet, image_model(resnet.side)),
    ):
        exact = Subject(*model, in_precision(network, "FP32")).first_answer(1)
        for precision in ("TF32", "FP16"):
            with findings.attempt(title := f"the {kind} in {precision}"):
                subjects[title] = subject = Subject(*model, in_precision(network, precision))
                _measure_noise(findings, title, subject, exact)
                judge(findings, title, subject)
    for title, subject in subjects.items():
        if findings.seconds_left > 10:
            verdicts = {x: subject.batching(Faults(leak_share=x)) for x in _FAINT_LEAKS}
            caught = {str(share): not verdict.enabled for share, verdict in verdicts.items()}
            findings.measure(f"{title}, with fainter leaks", "whether each was caught", **caught)
