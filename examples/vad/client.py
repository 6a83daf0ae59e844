"""Streams recordings to the `vad` model, all at once, and prints where each has speech.

Run it with `make example-vad`, which gives it a server for as long as it needs one.
"""

import argparse
import json
import queue
import subprocess
import sys
import threading
import uuid
import wave
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException

Floats = NDArray[np.float32]

MODELS = Path(__file__).parent / "models"
RATE = 16_000
CHUNK = 512
# The first three resonances of the mouth, in Hz, for five vowels.
VOWELS = [
    (730, 1090, 2440),
    (530, 1840, 2480),
    (270, 2290, 3010),
    (570, 840, 2410),
    (300, 870, 2240),
]


def read_wav(path: Path) -> Floats:
    advice = f"Convert it: ffmpeg -i {path} -ar 16000 -ac 1 -c:a pcm_s16le converted.wav"
    try:
        with wave.open(str(path)) as file:
            rate, channels, width = file.getframerate(), file.getnchannels(), file.getsampwidth()
            data = file.readframes(file.getnframes())
    except OSError as error:
        sys.exit(f"can't read {path}: {error.strerror}")
    except (wave.Error, EOFError):
        sys.exit(f"{path} is not a plain PCM WAV file.\n{advice}")
    if (rate, channels, width) != (RATE, 1, 2):
        has = f"{rate} Hz, {8 * width} bits and {channels} channel{'s' * (channels != 1)}"
        sys.exit(f"{path} has {has}, but it must have 16000 Hz, 16 bits and 1 channel.\n{advice}")
    if len(data) < width:
        sys.exit(f"{path} has no samples")
    return np.frombuffer(data, "<i2", len(data) // width).astype(np.float32) / 32768


def make_up(seed: int) -> tuple[str, Floats]:
    """Returns a name, and four seconds of faint noise in which a synthetic voice babbles once."""
    random = np.random.default_rng(seed)
    start_s, length_s = random.uniform(0.3, 1.5), random.uniform(1.2, 2)
    time_s = np.arange(int(length_s * RATE)) / RATE
    syllable_starts_s = np.arange(0, length_s + 0.2, 0.2)
    vowels = random.choice(VOWELS, len(syllable_starts_s))
    resonances_hz = [np.interp(time_s, syllable_starts_s, each) for each in vowels.T]
    pitch_hz = random.uniform(110, 190) * (1 + 0.1 * np.sin(9 * time_s) - 0.1 * time_s)
    phase = 2 * np.pi * np.cumsum(pitch_hz) / RATE

    voice = np.zeros_like(time_s)
    for harmonic in range(1, 30):
        gains = [1 / (1 - (harmonic * pitch_hz / x) ** 2 + 0.15j) for x in resonances_hz]
        voice += (np.prod(gains, axis=0) * np.exp(1j * harmonic * phase)).real / harmonic
    voice *= np.abs(np.cos(np.pi * time_s / 0.2))

    audio, first = random.normal(0, 0.002, 4 * RATE), int(start_s * RATE)
    audio[first : first + len(voice)] += 0.5 * voice / np.abs(voice).max()
    return f"made-up voice at {start_s:.1f}-{start_s + length_s:.1f} s", audio.astype(np.float32)


def stream(url: str, audio: Floats) -> list[float]:
    """Sends the chunks as one sequence. Returns how likely each is to be speech."""
    chunks = np.pad(audio, (0, -len(audio) % CHUNK)).reshape(-1, 1, CHUNK)
    # The id must differ from those of all other clients of the server.
    sequence_id = uuid.uuid4().hex
    answers: queue.Queue[triton.InferResult | InferenceServerException] = queue.Queue()
    probabilities = []
    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for index, chunk in enumerate(chunks):
            client.async_stream_infer(
                "vad",
                [triton.InferInput("audio", [1, CHUNK], "FP32").set_data_from_numpy(chunk)],
                sequence_id=sequence_id,
                sequence_start=index == 0,
                sequence_end=index == len(chunks) - 1,
            )
            # Without this wait, all of a long recording would pile up in the server's queue.
            if isinstance(answer := answers.get(), InferenceServerException):
                raise answer
            probabilities.append(answer.as_numpy("speech").item())
    return probabilities


def find_speech(probabilities: list[float]) -> list[tuple[float, float]]:
    """Returns starts and ends in seconds, by the default thresholds of Silero's library."""
    spans: list[tuple[float, float]] = []
    is_speech = False
    for index, probability in enumerate(probabilities):
        # Speech ends at a lower threshold than it starts at, so that it doesn't flicker.
        is_speech = probability >= (0.35 if is_speech else 0.5)
        if is_speech:
            start_s, end_s = index * CHUNK / RATE, (index + 1) * CHUNK / RATE
            if spans and start_s - spans[-1][1] < 0.1:
                start_s, _ = spans.pop()
            spans.append((start_s, end_s))
    return [(start_s, end_s) for start_s, end_s in spans if end_s - start_s > 0.25]


def count_chunks_and_runs(url: str) -> tuple[int, int]:
    with triton.InferenceServerClient(url) as client:
        stats = client.get_inference_statistics("vad", client_timeout=30).model_stats[0]
    return stats.inference_count, stats.execution_count


@contextmanager
def serving(program: str) -> Iterator[str]:
    """Starts a server on free ports of this machine, and yields its gRPC address once ready."""
    flags = ["--port", "0", "--grpc-port", "0", "--log-format", "json"]
    command = [program, "serve", str(MODELS), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log, url = [], ""
            for line in server.stderr:
                record = json.loads(line) if line.startswith("{") else {"message": line.rstrip()}
                log.append(record["message"])
                url = record.get("grpc", url)
                if record["message"].startswith(("ready", "serving, but not ready")):
                    break
            if not log or not log[-1].startswith("ready"):
                sys.exit("\n".join(["the server didn't start:", *log]))
            threading.Thread(target=server.stderr.read).start()  # or a full pipe would stop it
            yield url
        finally:
            server.terminate()


def report(url: str, recordings: list[tuple[str, Floats]]) -> None:
    chunks_before, runs_before = count_chunks_and_runs(url)
    names, audios = zip(*recordings, strict=True)
    with ThreadPoolExecutor(len(audios)) as pool:
        for name, probabilities in zip(names, pool.map(partial(stream, url), audios), strict=True):
            spans = ", ".join(
                f"{start:.1f}-{end:.1f} s" for start, end in find_speech(probabilities)
            )
            print(f"{name}: speech at {spans}" if spans else f"{name}: no speech")
    chunks, runs = count_chunks_and_runs(url)
    print(f"the server took {chunks - chunks_before:,} chunks in {runs - runs_before:,} runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recordings", nargs="*", type=Path, help="16 kHz mono WAV files. By default, it makes up 8"
    )
    parser.add_argument("--url", help="a running server's gRPC address, such as 127.0.0.1:8001")
    parser.add_argument("--trtserve", default="trtserve", help="what to start, without --url")
    options = parser.parse_args()

    recordings = [(str(path), read_wav(path)) for path in options.recordings]
    with nullcontext(options.url) if options.url else serving(options.trtserve) as url:
        try:
            report(url, recordings or [make_up(seed) for seed in range(8)])
        except InferenceServerException as error:
            if error.status() == "StatusCode.UNAVAILABLE" and options.url:
                sys.exit(f"{error.message()}\nIs `make serve-vad` ready, with gRPC at {url}?")
            sys.exit(f"the server answered: {error.message()}")


if __name__ == "__main__":
    main()
