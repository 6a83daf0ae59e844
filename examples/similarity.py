"""Embeds sentences through NVIDIA's tritonclient, and prints how alike they are.

Start the server first, with `make serve`.
"""

import argparse
import json
import sys

import numpy as np
import tritonclient.http as triton
from tokenizers import Tokenizer

MODEL = "all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The server ran out of GPU memory.",
    "There is no room left on the graphics card.",
]


def load_tokenizer(max_length=256):
    """Returns the model's tokenizer, whose file would otherwise make every text 128 tokens long."""
    settings = json.loads(Tokenizer.from_pretrained(f"Xenova/{MODEL}").to_str())
    settings["padding"], settings["truncation"]["max_length"] = None, max_length
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.x, or 0.x


def embed(client, tokenizer, sentence):
    ids = np.array([tokenizer.encode(sentence).ids], np.int64)
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    inputs = [
        triton.InferInput(name, list(array.shape), "INT64").set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    vector = client.infer(MODEL, inputs).as_numpy("last_hidden_state")[0].mean(axis=0)
    return vector / np.linalg.norm(vector)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--url", default="127.0.0.1:8000")
    options = parser.parse_args()

    tokenizer = load_tokenizer()
    try:
        with triton.InferenceServerClient(options.url.removeprefix("http://")) as client:
            vectors = np.array([embed(client, tokenizer, each) for each in options.sentences])
    except (OSError, triton.InferenceServerException) as error:
        sys.exit(f"no answer from {options.url}: {error}\nIs `make serve` running, and ready?")
    for sentence, similarities in zip(options.sentences, vectors @ vectors.T, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), sentence, sep="  ")


if __name__ == "__main__":
    main()
