"""A tiny tokenizer, tiny text models, and the answers that those should give."""

import json

import numpy as np
from onnx import numpy_helper

from tests.support.harness import parse_model, write_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijkl"]
CLS, SEP, WIDTH = 2, 3, 6
TABLE, TYPES, PLACES = (
    np.random.default_rng(size).normal(size=(size, WIDTH)).astype(np.float32)
    for size in (len(WORDS), 2, 512)
)


def tokenizer_json(words=WORDS, before=(CLS,), after=(SEP,)):
    """Its own padding and truncation would spoil every answer."""

    def specials(ids, type_id=0):
        return [{"SpecialToken": {"id": words[each], "type_id": type_id}} for each in ids]

    single = [*specials(before), {"Sequence": {"id": "A", "type_id": 0}}, *specials(after)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    padding = {"strategy": {"Fixed": 5}, "direction": "Right", "pad_to_multiple_of": None}
    return {
        "version": "1.0",
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": words[0]},
        "added_tokens": [
            {"id": i, "content": words[i], "special": True, **flags} for i in range(4)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, *specials(after, 1)],
            "special_tokens": {
                words[i]: {"id": words[i], "ids": [i], "tokens": [words[i]]} for i in range(4)
            },
        },
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(words)},
            "unk_token": "[UNK]",
        },
    }


def write_tokenizer(path, words=WORDS):
    path.write_text(json.dumps(tokenizer_json(words)))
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


def write_files(folder, files):
    """Each is bytes, or a value to write as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_raw = isinstance(content, bytes)
        (folder / name).write_bytes(content if is_raw else json.dumps(content).encode())


def module_files(pooling, *later, package="sentence_transformers.models"):
    """The files of a sentence-transformers model. `later` has names, or (name, config, weights)."""
    modules = [{"path": "", "type": f"{package}.Transformer"}]
    files = {"modules.json": modules}
    pooling = {"pooling_mode": pooling} if isinstance(pooling, str | list) else pooling
    for index, each in enumerate([("Pooling", pooling, None), *later], 1):
        kind, config, weights = (each, None, None) if isinstance(each, str) else each
        modules.append({"path": f"{index}_{kind}", "type": f"{package}.{kind}"})
        if config is not None:
            files[f"{index}_{kind}/config.json"] = config
        if weights is not None:
            import safetensors.numpy

            files[f"{index}_{kind}/model.safetensors"] = safetensors.numpy.save(weights)
    return files


def tokens(text):
    return hidden([CLS, *ids_of(text), SEP])


def ids_of(text):
    return [WORDS.index(word) if word in WORDS else 1 for word in text.split()]


def hidden(ids, type_ids=0):
    return TABLE[ids] + TYPES[type_ids] + PLACES[: len(ids)]


def unit(vector):
    return vector / np.linalg.norm(vector)


def embedding(text):
    return unit(tokens(text).mean(axis=0))


def logits(query, document):
    first, second = [CLS, *ids_of(query), SEP], [*ids_of(document), SEP]
    return hidden(first + second, [0] * len(first) + [1] * len(second)).sum(axis=0)


def sentences(count, most_words=14):
    generator = np.random.default_rng(count)
    lengths = generator.integers(0, most_words + 1, count)
    return [" ".join(generator.choice(WORDS[4:], length)) for length in lengths]
