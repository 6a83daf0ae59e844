"""A tiny tokenizer, tiny text models, and the answers that those should give."""

import numpy as np
from onnx import numpy_helper
from tokenizers import Padding, Tokenizer, Truncation, models, pre_tokenizers, processors

from harness import parse_model, write_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijkl"]
CLS, SEP, WIDTH = 2, 3, 6
TABLE, TYPES, PLACES = (
    np.random.default_rng(size).normal(size=(size, WIDTH)).astype(np.float32)
    for size in (len(WORDS), 2, 512)
)


def write_tokenizer(path, words=WORDS):
    """Its own padding and truncation would spoil every answer."""
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, "[UNK]"))
    tokenizer.add_special_tokens(words[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    single = [{"ids": [CLS]}, {"seq": "A"}, {"ids": [SEP]}]
    pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [SEP], "type_id": 1}]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair)
    tokenizer.padding, tokenizer.truncation = Padding(length=5), Truncation(5)
    tokenizer.save(path)
    return path


def text_model(logit_count=0, ids="int64", rows="N", length="L"):
    """A vector for each token, or with logits, the first values of the sum of those."""
    names = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
    inputs = ", ".join(f"{ids}[{rows},{length}] {name}" for name in names)
    output = f"float[{rows},{length},{WIDTH}] hidden"
    nodes = """
        words = Gather(table, input_ids)
        kinds = Gather(types, token_type_ids)
        spots = Gather(places, position_ids)
        hidden = Sum(words, kinds, spots)"""
    if logit_count:
        output = f"float[{rows},{logit_count}] logits"
        nodes += """
            mask = Cast<to = 1>(attention_mask)
            sums = Einsum<equation = "nl,nlw->nw">(mask, hidden)
            logits = Gather<axis = 1>(sums, columns)"""
    model = parse_model(f"g ({inputs}) => ({output}) {{{nodes}}}")
    weights = {"table": TABLE, "types": TYPES, "places": PLACES}
    weights |= {"columns": np.arange(logit_count)} if logit_count else {}
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    return model


def write_text_model(repository, name, model=None, config=None, **text):
    config = {"text": {"task": "embed", **text}, **(config or {})}
    write_model(repository, name, model or text_model(), config)
    return write_tokenizer(repository / name / "tokenizer.json")


def ids_of(text):
    return [WORDS.index(word) if word in WORDS else 1 for word in text.split()]


def hidden(ids, type_ids=0):
    return TABLE[ids] + TYPES[type_ids] + PLACES[: len(ids)]


def unit(vector):
    return vector / np.linalg.norm(vector)


def embedding(text):
    return unit(hidden([CLS, *ids_of(text), SEP]).mean(axis=0))


def logits(query, document):
    first, second = [CLS, *ids_of(query), SEP], [*ids_of(document), SEP]
    return hidden(first + second, [0] * len(first) + [1] * len(second)).sum(axis=0)


def sentences(count, most_words=14):
    generator = np.random.default_rng(count)
    lengths = generator.integers(0, most_words + 1, count)
    return [" ".join(generator.choice(WORDS[4:], length)) for length in lengths]
