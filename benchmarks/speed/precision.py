"""The size, error and CPU speed of all-MiniLM-L6-v2 in each precision and at each graph level."""

import json
import statistics
import tempfile
from pathlib import Path

import httpx
import numpy as np
import tritonclient.http as triton

from benchmarks.common.minilm import MIB, OUTPUT, PROFILES, connect, original
from benchmarks.common.servers import running

SAMPLES = Path(__file__).parents[2] / "engines/all-MiniLM-L6-v2/samples.jsonl"
SHAPES = ((1, 16), (8, 128))
ROUNDS = 25
# Wide enough to let each one serve, so that it can be measured.
VARIANTS = {
    name: {"precision": name, "tolerance": 0.9} for name in ("native", "fp16", "mixed", "int8")
}
VARIANTS |= {f"level-{level}": {"options": {"graph_opt_level": level}} for level in range(3)}
# Sentences that it wasn't calibrated on.
TEXTS = (
    "The ferry leaves at dawn, unless the harbour is closed by fog.",
    "Add the lentils once the onions have softened, and simmer for twenty minutes.",
    "Her thesis argued that medieval guilds slowed the spread of new tools.",
    "Why does my laptop get so hot when it is only playing music?",
    "Interest rates were left unchanged for a third month.",
    "A goalkeeper may not pick up a deliberate pass from a team-mate.",
    "thanks!",
    "The tenant shall return all keys within seven days of the end of the lease, and pay for any "
    "lock that has to be replaced because a key is missing.",
)


def infer(client, name, ids):
    arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    inputs = [
        triton.InferInput(key, list(ids.shape), "INT64").set_data_from_numpy(array)
        for key, array in arrays.items()
    ]
    result = client.infer(name, inputs, parameters={"explain": True})
    return result.as_numpy(OUTPUT), result.get_response()["parameters"]["compute_us"] / 1000


def held_out(client, name, sentences):
    """The worst relative L2 error, and the least cosine between mean-pooled embeddings."""
    errors, cosines = [], []
    for ids in sentences:
        got, expected = (infer(client, each, ids)[0][0] for each in (name, "native"))
        errors.append(np.linalg.norm(got - expected) / np.linalg.norm(expected))
        one, other = got.mean(0), expected.mean(0)
        cosines.append(one @ other / np.linalg.norm(one) / np.linalg.norm(other))
    return max(errors), min(cosines)


def main():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    padded = tokenizer.encode_batch(list(TEXTS))
    sentences = [np.array([each.ids[: sum(each.attention_mask)]], np.int64) for each in padded]
    longest = {"dims": {"batch_size": [1, 1, 4], "sequence_length": [1, 256, 512]}}
    wide = {"dims": {"batch_size": [1, 1, 32], "sequence_length": [1, 8, 16]}}
    common = {"source": str(original()), "samples": str(SAMPLES)}
    common["profiles"] = [*PROFILES, longest, wide]
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "server.json"
        config.write_text(json.dumps({"models": {k: common | v for k, v in VARIANTS.items()}}))
        settings = ["--config", config, "--device", "cpu", "--streams", 1, "--cache-dir", folder]
        with running("trtserve", "serve", *settings) as (url, _), connect(url) as client:
            times_ms = {(name, shape): [] for name in VARIANTS for shape in SHAPES}
            for _ in range(ROUNDS):  # in turns, so that the machine's drift hits all alike
                for (name, shape), each in times_ms.items():
                    each.append(infer(client, name, random.integers(1000, 30000, shape))[1])
            print("variant  weights MiB  error: samples  held out  cosine  ms at", *SHAPES)
            for model in httpx.get(f"{url}/v2/memory").json()["models"]:
                name = model["model"]
                checked = client.get_model_metadata(name)["precision"].get("error", 0)
                error, cosine = held_out(client, name, sentences)
                medians = (statistics.median(times_ms[name, shape]) for shape in SHAPES)
                print(
                    f"{name:8} {model['weights_bytes'] / MIB:11.1f} {checked:15.4f} {error:9.4f} "
                    f"{cosine:7.4f}",
                    *(f"{each:9.1f}" for each in medians),
                )


if __name__ == "__main__":
    main()
