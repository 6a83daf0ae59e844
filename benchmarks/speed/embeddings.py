"""Mixed-length sentences through /v1/embeddings, against sentence-transformers in process.

sentence-transformers runs in a child, under the Python that has PyTorch, and times itself there.
The two take turns on the same cores, and the `openai` client's work counts against the server.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai

from benchmarks.common.servers import require, running

MODEL = "all-MiniLM-L6-v2"
SOURCE = f"hf://sentence-transformers/{MODEL}"
LEAST_SPEEDUP = 1.5
CORES = len(os.sched_getaffinity(0))
LEAST_COSINE = 0.9999
BATCH_SIZES = (4, 8, 16, 32, 64)
SUBJECTS = ("the ferry", "our neighbour", "a retired surveyor", "the night shift", "nobody", "she")
VERBS = ("repainted", "forgot about", "paid for", "photographed", "argued over", "misplaced")
OBJECTS = ("the lighthouse", "two crates of quinces", "an overdue invoice", "it", "the timetable")
ENDINGS = ("", "", "before dawn", "in 1987", "despite the thunderstorm", "on the way to Lisbon")
JOINS = (", and ", ", although ", " because ", "; meanwhile ", " after ")


def make_sentences(count):
    """Most have a clause or three, and a few are paragraphs. None needs truncating."""
    choices = random.Random(0)

    def clause():
        return " ".join(map(choices.choice, (SUBJECTS, VERBS, OBJECTS, ENDINGS))).strip()

    def sentence():
        more = min(int(choices.lognormvariate(0.2, 1)), 12)
        return clause() + "".join(choices.choice(JOINS) + clause() for _ in range(more)) + "."

    return [sentence() for _ in range(count)]


def timed(embed, sentences, list_size):
    """The seconds to embed them, one list after another, and their vectors."""
    start = time.perf_counter()
    lists = [embed(sentences[at : at + list_size]) for at in range(0, len(sentences), list_size)]
    return time.perf_counter() - start, np.concatenate(lists)


def encode_on_request():
    """The child: it answers each line of settings with its seconds, and saves the vectors."""
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(f"sentence-transformers/{MODEL}", device="cpu")
    for job in map(json.loads, sys.stdin):
        torch.set_num_threads(job["threads"])
        seconds, vectors = timed(
            lambda texts, size=job["batch_size"]: model.encode(texts, batch_size=size),
            job["sentences"],
            job["list_size"],
        )
        np.save(job["path"], vectors)
        print(seconds, flush=True)


@contextmanager
def baseline(python):
    command = [python, "-m", __spec__.name, "--child"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as child,
    ):
        path = f"{folder}/vectors.npy"

        def encode(sentences, list_size, batch_size, threads):
            job = {"sentences": sentences, "list_size": list_size, "path": path}
            job |= {"batch_size": batch_size, "threads": threads}
            print(json.dumps(job), file=child.stdin, flush=True)
            if not (seconds := child.stdout.readline()):
                sys.exit(f"sentence-transformers failed under {python}")
            return float(seconds), np.load(path)

        yield encode


def fastest_settings(encode, sentences, list_size):
    """The best batch size on all cores, and then whether half as many threads beat that."""
    sizes = [size for size in BATCH_SIZES if size <= list_size][-4:] or [list_size]
    sentences = sentences[: 8 * list_size]  # whole lists, since their size decides the padding
    print(f"  choosing sentence-transformers' settings on {len(sentences)} sentences")
    seconds = {(size, CORES): encode(sentences, list_size, size, CORES)[0] for size in sizes}
    if CORES > 1:
        fewer = min(seconds, key=seconds.get)[0], CORES // 2
        seconds[fewer] = encode(sentences, list_size, *fewer)[0]
    for (size, threads), each in seconds.items():
        print(f"    batch size {size}, {threads} thread(s): {each:.2f} s")
    return min(seconds, key=seconds.get)


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def compare(embed, encode, sentences, list_size, rounds):
    """Returns the findings. Ratios are taken within a round, since the machine's speed drifts."""
    label = "one list" if list_size == len(sentences) else f"lists of {list_size}"
    print(label)
    settings = fastest_settings(encode, sentences, list_size)
    sides = {
        "trtserve": lambda: timed(embed, sentences, list_size),
        "sentence-transformers": lambda: encode(sentences, list_size, *settings),
    }
    seconds, cosines = {name: [] for name in sides}, []
    for index in range(rounds):
        answers = []
        for name in sorted(sides, reverse=index % 2 == 1):
            taken, vectors = sides[name]()
            seconds[name].append(taken)
            answers.append(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
        cosines.append(np.sum(answers[0] * answers[1], axis=1))
    for name, each in seconds.items():
        print(f"  {name}: {spread(each)} s")
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    cosine = np.min(cosines)
    return (
        (f"{label}: least cosine {cosine:.7f}, of at least {LEAST_COSINE}", cosine >= LEAST_COSINE),
        (
            f"{label}: {spread(ratios)} times as fast as sentence-transformers, of {LEAST_SPEEDUP}",
            statistics.median(ratios) >= LEAST_SPEEDUP,
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--torch-python", default=".venv-torch/bin/python")
    parser.add_argument("--source", default=SOURCE, help=f"what serves {MODEL}")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        encode_on_request()
        return
    if min(arguments.sentences, arguments.rounds) < 1:
        parser.error("--sentences and --rounds must be at least 1")
    if not Path(arguments.torch_python).exists():
        parser.error(f"there is no {arguments.torch_python}: run `make bench-embeddings`")

    sentences = make_sentences(arguments.sentences)
    settings = [f"{MODEL}={arguments.source}", "--device", "cpu", "--streams", CORES]
    with (
        baseline(arguments.torch_python) as encode,
        running("trtserve", "serve", *settings) as (url, _),
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):

        def embed(texts):
            answer = client.embeddings.create(model=MODEL, input=texts)
            return [each.embedding for each in answer.data]

        encode(sentences[:64], 64, 32, CORES)
        tokens = client.embeddings.create(model=MODEL, input=sentences).usage.prompt_tokens
        words = [len(each.split()) for each in sentences]
        print(
            f"{len(sentences)} sentences of {min(words)} to {max(words)} words, "
            f"{tokens} tokens in all, on {CORES} core(s)"
        )
        findings = []
        for list_size in dict.fromkeys((len(sentences), min(32, len(sentences)))):
            findings += compare(embed, encode, sentences, list_size, arguments.rounds)
    require(*findings)


if __name__ == "__main__":
    main()
