"""What is measured: each row's work, its contenders with the settings to try, and its targets."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.speed.peers import launch, pipelines, workloads

OURS = "trtserve"


@dataclass(frozen=True)
class Contender:
    label: str
    launch: Callable | None  # None: it runs in this process


CONTENDERS = {
    OURS: Contender("trtserve", launch.trtserve),
    "unbatched": Contender("trtserve, batching off", launch.trtserve),
    "cold": Contender("trtserve, empty cache", launch.trtserve),
    "triton": Contender("Triton (Python backend)", launch.triton),
    "mlserver": Contender("MLServer", launch.mlserver),
    "mosec": Contender("mosec", launch.mosec),
    "ceiling": Contender("empty ASGI handler", launch.ceiling),
    "fastapi": Contender("plain FastAPI", launch.fastapi),
    "fastapi-inline": Contender("plain FastAPI, on the loop", launch.fastapi),
    "bare": Contender("bare ONNX Runtime", None),
}
LABELS = {name: each.label for name, each in CONTENDERS.items()} | {"peak": "its own peak"}


@dataclass(frozen=True)
class Target:
    must: float | None = None
    aim: float | None = None


@dataclass(frozen=True)
class Row:
    title: str
    workload: Callable
    # For each contender, keywords for its function in launch.py. Trials choose among several.
    settings: dict[str, list[dict]]
    # By contender, for how many times better trtserve is than it.
    targets: dict[str, Target] = field(default_factory=dict)
    encoding: str = "json"
    connections: int = 1
    figure: str = "requests_per_s"
    has_both_cores: bool = False
    seconds: int = 1  # short, so that the contenders of a round see the same machine
    repeats: int = 3  # times --rounds


DEFAULTS = [{}]
TRITON_TINY = [{"batch": 32, "delay_us": 2000}, {"batch": 32}, {"batch": 0}]
MOSEC_TINY = [{"batch": 32, "delay_ms": 1}]
# Triton's 8 HTTP threads would take turns on the one core, each with a large body.
TRITON_IMAGE = [{"batch": rows, "http_threads": count} for count in (1, 8) for rows in (8, 0)]
MOSEC_IMAGE = [{"batch": 1}, {"batch": 8, "delay_ms": 1}]
ALONE = {OURS: DEFAULTS, "triton": [{"batch": 0}], "mlserver": [{"batch": 0}]}
ALONE |= {"mosec": [{"batch": 1}]}

ROWS = {
    "tiny-json": Row(
        "tiny, JSON, 32 connections",
        workloads.tiny,
        {
            OURS: DEFAULTS,
            "triton": TRITON_TINY,
            "mlserver": [{"batch": 0}, {"batch": 32, "delay_ms": 1}],
            "mosec": MOSEC_TINY,
            "ceiling": DEFAULTS,
            "fastapi": DEFAULTS,
            "fastapi-inline": [{"prefix": "/inline"}],
        },
        {"triton": Target(1.5, 2), "mlserver": Target(4), "fastapi": Target(5)},
        connections=32,
    ),
    "tiny-binary": Row(
        "tiny, binary, 32 connections",
        workloads.tiny,
        {OURS: DEFAULTS, "triton": TRITON_TINY, "mosec": MOSEC_TINY},
        {"triton": Target(1.5, 2)},
        encoding="binary",
        connections=32,
    ),
    "latency": Row(
        "tiny, p50 at 1 connection",
        workloads.tiny,
        ALONE | {"triton": [{"batch": 0}, {"batch": 32}]},
        {"triton": Target(1, 2)},
        figure="p50_ms",
    ),
    "image-json": Row(
        "image, JSON, 8 connections",
        workloads.image,
        ALONE | {"triton": TRITON_IMAGE},
        {"triton": Target(2, 3)},
        connections=8,
        seconds=2,
        repeats=2,
    ),
    "image-binary": Row(
        "image, binary, 8 connections",
        workloads.image,
        {OURS: DEFAULTS, "triton": TRITON_IMAGE, "mosec": MOSEC_IMAGE},
        {"triton": Target(1.5, 2)},
        encoding="binary",
        connections=8,
    ),
    "minilm": Row(
        "MiniLM, mixed lengths, 16 connections",
        workloads.mixed_lengths,
        {
            OURS: [{"batching": {"pad": {"axis": "sequence_length"}}}],
            "unbatched": [{"batching": {"enabled": False}}],
            "triton": [{"batch": rows, "instances": 2} for rows in (8, 0)],
            "bare": [{"group_tokens": each} for each in (256, 0, 128, 512, 1024)],
        },
        {"triton": Target(1.1), "bare": Target(0.93, 0.97)},
        connections=16,
        has_both_cores=True,
        seconds=5,  # a run's last requests leave a core idle, which a short one would magnify
        repeats=1,
    ),
    "python": Row(
        "tiny Python model, 32 connections",
        pipelines.tiny,
        {OURS: TRITON_TINY[:2], "triton": TRITON_TINY[:2]},
        {"triton": Target(0.8, 1.2)},
        connections=32,
    ),
    "python-unbatched": Row(
        "the same, with no dynamic_batching",
        pipelines.tiny,
        {OURS: DEFAULTS, "triton": DEFAULTS},
        {"triton": Target(0.8, 1.2)},
        connections=32,
    ),
    "ensemble": Row(
        "three Python steps, a picture, 8 connections",
        pipelines.ensemble,
        {OURS: [{"batch": 0}, {"batch": 8}], "triton": TRITON_IMAGE},
        {"triton": Target(1, 1.5)},
        encoding="binary",
        connections=8,
    ),
    "calls": Row(
        f"{pipelines.CALLS} calls from Python, p50",
        pipelines.calls,
        {OURS: DEFAULTS, "triton": DEFAULTS},
        {"triton": Target(1, 2)},
        figure="p50_ms",
    ),
    "calls-two-cores": Row(
        "the same calls, on both cores",
        pipelines.calls,
        {OURS: DEFAULTS, "triton": DEFAULTS},
        {"triton": Target(1, 2)},
        has_both_cores=True,
    ),
    "overload": Row(
        "overload, answered in time",
        workloads.one_length,
        {OURS: DEFAULTS},
        {"peak": Target(0.9, 0.98)},
        connections=16,
        seconds=5,
        repeats=1,
    ),
    "start": Row(
        "start to first answer",
        workloads.tiny,
        {OURS: DEFAULTS, "cold": [{"has_cache": False}]} | ALONE,
        figure="start_s",
        repeats=1,
    ),
}
# Upper limits, for trtserve with a warm build cache and with an empty one.
START_TARGETS = {"start_s": Target(1.5, 1), "resident_mb": Target(120)}
