"""examples/vad, installed by its rule in the Makefile, gives each stream Silero's own answers."""

import re
import runpy
import shutil
import subprocess
import sys
import wave

import numpy as np
import onnxruntime
import pytest

from tests.support.harness import at_once, serving
from tests.support.paths import ROOT

CLIENT = ROOT / "examples/vad/client.py"
EXAMPLE = runpy.run_path(str(CLIENT))


def alone(session, audio):
    """Runs the unmodified model on one stream, as the library's OnnxWrapper does."""
    padded = np.pad(audio, (64, -len(audio) % 512))
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(audio), 512):
        inputs = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16000)}
        output, state = session.run(None, inputs)
        probabilities.append(output.item())
    return probabilities


def write_wav(path, audio, rate=16000, channels=1, width=2):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes((audio * 32767).astype("<i2").tobytes())


def run_client(*arguments):
    command = [sys.executable, CLIENT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def folder(package_index, program, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    made = shutil.ignore_patterns(".silero", "1")
    shutil.copytree(CLIENT.parent, root / "examples/vad", ignore=made)
    make = [program("make", "Debian's make"), "-f", ROOT / "Makefile"]
    # The tests' own environment stands in for the server's, and nothing is installed into it.
    make += [f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.examples"]
    subprocess.run([*make, "examples/vad/.silero/.assembled"], cwd=root, check=True)
    return root / "examples/vad"


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder / "models", "--grpc-port", 0) as server:
        yield server


def test_streams_share_runs_and_each_gets_what_the_model_gives_it_alone(folder, server):
    # Their lengths differ, so that streams leave the batches at different times.
    audios = [EXAMPLE["make_up"](seed)[1][: 64_000 - 1000 * seed] for seed in range(24)]
    url = server.addresses["grpc"]
    before = EXAMPLE["count_chunks_and_runs"](url)
    answers = at_once(lambda audio: EXAMPLE["stream"](url, audio), audios)
    chunks, runs = np.subtract(EXAMPLE["count_chunks_and_runs"](url), before)
    assert runs < chunks == sum(map(len, answers))

    original = onnxruntime.InferenceSession(folder / ".silero/silero_vad/data/silero_vad.onnx")
    for audio, got in zip(audios, answers, strict=True):
        np.testing.assert_allclose(got, alone(original, audio), rtol=0, atol=1e-4)
        assert min(got) < 0.1 < 0.9 < max(got)


def test_the_client_finds_its_made_up_voices(server):
    output = run_client("--url", server.addresses["grpc"]).stdout
    spans = re.findall(r"(?m)^made-up voice at (.+)-(.+) s: speech at ([\d.]+)-([\d.]+) s$", output)
    assert len(spans) == 8, output
    np.testing.assert_allclose(*np.hsplit(np.array(spans, float), 2), atol=0.35)


def test_the_client_reads_recordings(server, tmp_path):
    write_wav(voice := tmp_path / "voice.wav", EXAMPLE["make_up"](0)[1])
    write_wav(click := tmp_path / "click.wav", np.ones(1))
    output = run_client("--url", server.addresses["grpc"], voice, click).stdout
    assert f"{voice}: speech at 1." in output
    assert f"{click}: no speech" in output


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: write_wav(path, np.zeros(8), rate=44100), "has 44100 Hz, 16 bits and 1 ch"),
        (lambda path: write_wav(path, np.zeros(8), channels=2), "and 2 channels, but it must"),
        (lambda path: write_wav(path, np.zeros(8), width=1), "has 16000 Hz, 8 bits"),
        (lambda path: write_wav(path, np.zeros(0)), "has no samples"),
        (lambda path: path.write_text("not a recording"), "is not a plain PCM WAV file"),
        (lambda path: path.touch(), "is not a plain PCM WAV file"),
        (lambda path: None, "No such file"),
    ],
    ids=["rate", "stereo", "depth", "no-samples", "text", "empty", "missing"],
)
def test_the_client_says_why_it_cannot_read_a_file(tmp_path, write, reason):
    write(tmp_path / "bad.wav")
    with pytest.raises(SystemExit, match=reason):
        EXAMPLE["read_wav"](tmp_path / "bad.wav")
