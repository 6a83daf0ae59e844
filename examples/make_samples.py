"""Writes the example model's sample requests, on which int8 is calibrated and precisions checked.

Samples should look like real traffic, and reach every profile in the model's config.yaml.
"""

import json
from pathlib import Path

from similarity import load_tokenizer

MODEL = "all-MiniLM-L6-v2"
TARGET = Path(__file__).parents[1] / "engines" / MODEL / "samples.jsonl"

QUERIES = [
    "How long do eggs keep?",
    "Where is the nearest station?",
    "The dog chased a ball.",
    "Please close the back door.",
    "Why do leaves turn red?",
    "hello",
    "cheap flights oslo to lisbon in march",
    "ERROR 504: gateway timed out",
    "I can't believe they won 3-0!",
    "symptoms of low iron",
    "Wo ist mein Koffer?",
    "reset password",
]
SENTENCES = [
    "The council voted on Tuesday to close the old bridge to lorries until its piers are repaired.",
    "Fry the onions gently for ten minutes, then add rice, a glass of wine and a pinch of salt.",
    "Revenue rose 4.7% to $312 million in the third quarter, although margins narrowed again.",
    "My order arrived two weeks late, the box was crushed, and nobody has answered my emails!",
    "def mean(values): return sum(values) / len(values)  # fails on an empty list",
    "The tenant shall give no less than sixty days' written notice before leaving the premises.",
    "Take one 250 mg tablet twice a day with food, and call your doctor if a rash appears.",
    "She had never seen the sea, and when the train rounded the cliff she forgot to breathe.",
]
PARAGRAPHS = [
    "A glacier grows where more snow falls in winter than melts in summer. Each layer presses on "
    "those below, until the air is squeezed out and the flakes become dense blue ice. Under its "
    "own weight the ice then creeps downhill, a few centimetres a day, plucking rocks from the "
    "valley floor and leaving them in ridges wherever its front comes to rest.",
    "We moved the database on Friday night, which was our first mistake. The copy finished at "
    "02:15, but an index was missing, so every search scanned forty million rows. By breakfast "
    "the queue held 9,000 jobs and customers were ringing. Rebuilding the index took twenty "
    "minutes; finding out that it was missing had taken six hours.",
    "The visitors defended deep for an hour and seemed content with a draw. Then their captain "
    "won the ball near the halfway line, slipped past two tackles and curled a shot in off the "
    "post. The home crowd, who had been singing since noon, fell silent. An equaliser in the last "
    "minute was ruled out for offside, and the manager was sent off for saying what he thought.",
    "Is the second novel as good as the first? Not quite. The island is drawn with the same "
    "care, and the grandmother (a retired smuggler who cheats at cards) is a delight. But the "
    "plot depends on a letter that anyone sensible would have opened in chapter two, and the "
    "ending arrives in such a hurry that three characters are simply never mentioned again.",
    "When a central bank raises interest rates, loans cost more and saving pays better, so "
    "households and firms put off spending. Prices respond slowly, often after a year or longer. "
    "That delay makes the job hard: officials must act on forecasts, knowing that too little "
    "lets inflation settle in, while too much throws people out of work for no good reason.",
]
# Each request is a list of rows.
REQUESTS = [
    *([text] for text in QUERIES + SENTENCES + PARAGRAPHS),
    [" ".join(PARAGRAPHS[:2])],
    [" ".join(SENTENCES + PARAGRAPHS[2:])],
    ["yes", "What time does the museum open on Sundays?", "red wool scarf", "Thanks, that worked."],
    ["weather tomorrow", "Who painted this ceiling, and when?"],
    [SENTENCES[2], "Shares fell.", "Analysts had expected a weaker result."],
    [PARAGRAPHS[0], "How do glaciers move?"],
    [" ".join(PARAGRAPHS[3:]), SENTENCES[7]],
]


def request(tokenizer, texts):
    rows = [tokenizer.encode(text).ids for text in texts]
    length = max(map(len, rows))
    ids = [token for row in rows for token in [*row, *[0] * (length - len(row))]]
    mask = [int(place < len(row)) for row in rows for place in range(length)]
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": [0] * len(ids)}
    return {
        "inputs": [
            {"name": name, "datatype": "INT64", "shape": [len(rows), length], "data": data}
            for name, data in inputs.items()
        ]
    }


def main():
    tokenizer = load_tokenizer(max_length=512)
    lines = [json.dumps(request(tokenizer, texts), separators=(",", ":")) for texts in REQUESTS]
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
