"""Made-up text with something to learn in it, and studies that read it."""

import csv
import json

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from harness.support import tiny_study

TOPICS = {"birds": "owl wren lark", "fish": "cod eel carp", "trees": "oak elm fir"}
FILLERS = ["the", "a", "one", "that", "café", "naïve"]


def sentences(count, seed=0):
    """Each has one word that gives its topic away."""
    random = np.random.default_rng(seed)
    for number in range(count):
        topic = list(TOPICS)[number % len(TOPICS)]
        words = [random.choice(TOPICS[topic].split()), *random.choice(FILLERS, random.integers(4))]
        yield " ".join(words), topic


def running_text(count, seed=0):
    return "".join(f"{text}.\n" for text, _ in sentences(count, seed))


def write_table(path, count, seed=0):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *sentences(count, seed)])


def write_tokenizer(path, kind="wordpiece"):
    """The three families split text in different ways, and the last does not split it at all.

    The file has padding and truncation on, as published ones do. The result has neither.
    """
    special, letters = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"], "abcdefghiklmnoprtvw"
    spec = {"version": "1.0", "added_tokens": [], "normalizer": None, "pre_tokenizer": None}
    if kind == "wordpiece":
        words = [*" ".join(TOPICS.values()).split(), "the", "one", "th", "caf", "na", "##é", "##ï"]
        pieces = [*words, ".", *letters, *(f"##{each}" for each in letters)]
        model = {"type": "WordPiece", "continuing_subword_prefix": "##", "unk_token": "[UNK]"}
        model |= {"max_input_chars_per_word": 100}
        spec |= {"pre_tokenizer": {"type": "BertPreTokenizer"}}
        spec |= {"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}}
        pieces = [each for each in pieces if each not in ("##b", "##c", "##d", "##f", "##g", "##h")]
        pieces = pieces[:56] + [f"unused{n}" for n in range(56 - len(pieces))]
    else:
        space, newline = ("Ġ", "Ċ") if kind == "byte-level" else ("▁", "\n")
        merges = [
            ("a", "a"),
            ("t", "h"),
            (space, "th"),
            (space, "a"),
            (newline, newline),
            ("e", "l"),
        ]
        merges += [("aa", "aa"), (".", newline), (space + "th", "e"), ("o", "n")]
        pieces = [*letters, ".", space, newline, *map("".join, merges)]
        model = {"type": "BPE", "unk_token": "[UNK]", "merges": merges}
        if kind == "byte-level":
            level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
            spec |= {"pre_tokenizer": level | {"use_regex": True}, "decoder": level}
            alphabet = (chr(n) for n in (*range(33, 127), *range(161, 173), *range(174, 324)))
            pieces += [each for each in alphabet if each not in pieces]
        else:
            replacing = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            steps = [{"type": "Prepend", "prepend": "▁"}, replacing]
            spec |= {"normalizer": {"type": "Sequence", "normalizers": steps}}
    spec["model"] = model | {"vocab": {token: n for n, token in enumerate([*special, *pieces])}}
    spec["post_processor"] = {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
    plain, written = (Tokenizer.from_str(json.dumps(spec)) for _ in range(2))
    written.padding, written.truncation = Padding(pad_id=1, length=5), Truncation(5)
    written.save(str(path))
    return plain.compile()


def language_study(layers, context=8, **experiment):
    study = tiny_study(layers=layers, **{"batch_size": 12, "epochs": 1} | experiment)
    return study | {"datasets": {"toy": {"text": "text.txt", "context": context}}}


def topic_study(layers, tokenizer="tokenizer.json", **experiment):
    study = tiny_study(layers=layers, **{"batch_size": 12, "epochs": 1} | experiment)
    dataset = {"csv": "table.csv", "tokenizer": tokenizer, "max_tokens": 8}
    return study | {"datasets": {"toy": dataset}}


def write_all(folder):
    (folder / "text.txt").write_text(running_text(50), encoding="utf-8")
    write_table(folder / "table.csv", 45)
    write_tokenizer(folder / "tokenizer.json")
