"""The flags of `infer` and `bench`. It imports little, so that --help answers at once."""

import argparse
import re
from pathlib import Path

from trtserve.units import parse_duration_ns

_SHARED = """\
An input that isn't given is made up from the model's metadata: one row, at a profile's `opt`.
It works with any server of the Open Inference Protocol. If that needs a key, put it in
TRTSERVE_API_KEY.
"""
INFER_EPILOG = f"""{_SHARED}
examples:
  trtserve infer all-MiniLM-L6-v2
  trtserve infer all-MiniLM-L6-v2 input_ids=@ids.npy --json
  trtserve infer all-MiniLM-L6-v2 --shape input_ids=2x16 --curl
"""
BENCH_EPILOG = f"""{_SHARED}
Ctrl-C prints what has been measured. The exit status is 1 if no request succeeded.

examples:
  trtserve bench all-MiniLM-L6-v2 --connections 1,8,32
  trtserve bench all-MiniLM-L6-v2 --samples samples.jsonl --rate 200 --timeout 100ms
"""
_MAX_CONNECTIONS = 60_000  # about as many as there are ports to call from
_MAX_RATE_PER_S = 10**7
_MAX_DURATION_NS = 7 * 86400 * 10**9


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")


def add_infer_flags(parser: argparse.ArgumentParser) -> None:
    _add_request_flags(parser, "send the first of them")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print only the response, as JSON")
    output.add_argument("--curl", action="store_true", help="print the request; don't send it")


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    _add_request_flags(parser, "send them in turn")
    load = parser.add_mutually_exclusive_group()
    load.add_argument(
        "--connections",
        metavar="N",
        type=lambda text: [_connection_count(each) for each in text.split(",")],
        default=[8],
        help="each sends as soon as it is answered; 1,8,32 makes a run of each (default: 8)",
    )
    load.add_argument(
        "--rate",
        metavar="R",
        type=lambda text: [_rate_per_s(each) for each in text.split(",")],
        help="send this many a second, however slow the answers; it takes a list too",
    )
    parser.add_argument(
        "--max-connections",
        metavar="N",
        type=_connection_count,
        default=4096,
        help="the most that --rate opens (default: %(default)s)",
    )
    parser.add_argument(
        "--duration",
        metavar="TIME",
        type=_positive_duration_ns,
        default="10s",
        dest="duration_ns",
        help="of each run (default: %(default)s)",
    )
    parser.add_argument(
        "--warm-up",
        metavar="TIME",
        type=_duration_ns,
        default="1s",
        dest="warm_up_ns",
        help="the same load before each run, which isn't counted (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print only JSON")


def _add_request_flags(parser: argparse.ArgumentParser, use_of_samples: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="its name on the server")
    parser.add_argument(
        "files", nargs="*", metavar="INPUT=@FILE.npy", help="an input's values, or a picture"
    )
    add_url(parser)
    parser.add_argument("--model-version", metavar="N", help="(default: the server's choice)")
    parser.add_argument(
        "--samples",
        metavar="FILE",
        type=Path,
        help=f"request bodies as JSON Lines, or an .npz: {use_of_samples}",
    )
    parser.add_argument(
        "--shape",
        metavar="INPUT=1x128",
        type=_named_shape,
        action="append",
        default=[],
        dest="shapes",
        help="the shape of a made-up input; the others follow it",
    )
    parser.add_argument(
        "--encoding",
        choices=("binary", "json"),
        help="of the tensors, both ways (default: binary, if the server has that extension)",
    )
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        type=_positive_duration_ns,
        dest="timeout_ns",
        help="sent as the request's `timeout` parameter, such as 500ms",
    )


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=((?:\d{1,18}(?:[x,]\d{1,18})*)?)", text)):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected one such as input_ids=1x128")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def _connection_count(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,9}\s*", text) or not 1 <= int(text) <= _MAX_CONNECTIONS:
        raise argparse.ArgumentTypeError(
            f"got {text!r}, expected a whole number from 1 to {_MAX_CONNECTIONS}"
        )
    return int(text)


def _rate_per_s(text: str) -> float:
    try:
        if 0 < (rate := float(text)) <= _MAX_RATE_PER_S:
            return rate
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"got {text!r}, expected requests a second: above 0, and at most {_MAX_RATE_PER_S}"
    )


def _duration_ns(text: str) -> int:
    try:
        duration_ns = parse_duration_ns(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if duration_ns > _MAX_DURATION_NS:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected at most a week")
    return duration_ns


def _positive_duration_ns(text: str) -> int:
    if (duration_ns := _duration_ns(text)) < 1000:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected at least 1us")
    return duration_ns
