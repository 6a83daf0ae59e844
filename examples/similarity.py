"""Embeds sentences through OpenAI's client, and prints how alike they are.

Start the server first, with `make serve`.
"""

import argparse
import sys

import numpy as np
import openai

SENTENCES = [
    "A cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The server ran out of GPU memory.",
    "There is no room left on the graphics card.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", nargs="*", default=SENTENCES)
parser.add_argument("--url", default="127.0.0.1:8000")
options = parser.parse_args()

url = options.url if "://" in options.url else f"http://{options.url}"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
try:
    answer = client.embeddings.create(model="all-MiniLM-L6-v2", input=options.sentences)
except openai.APIError as error:
    sys.exit(f"no answer from {url}: {error}\nIs `make serve` running, and ready?")

vectors = np.array([each.embedding for each in answer.data])
for sentence, similarities in zip(options.sentences, vectors @ vectors.T, strict=True):
    print(*(f"{value:5.2f}" for value in similarities), sentence, sep="  ")
