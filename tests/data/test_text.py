"""Running text and tables of texts, as people save them."""

import itertools
import re

import numpy as np
import pytest
from data.originals import prepared, refusal
from harness.texts import running_text, sentences, write_table, write_tokenizer
from pydantic import ValidationError

from crosstrain.data.digests import Digests
from crosstrain.data.tokenizing import Characters, FromFile
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

TEXT = running_text(40)
KINDS = ("wordpiece", "byte-level", "unsplit")


def assert_windows(found, ids, context, test=0.2, validation=0.0):
    ends = [0, len(ids) - round(test * len(ids)), len(ids)]
    ends.insert(1, ends[1] - round(validation * len(ids)))
    for split, (start, stop) in zip(
        ("train", "validation", "test"), itertools.pairwise(ends), strict=True
    ):
        starts = range(start, stop - context, context)
        windows = np.array([ids[at : at + context + 1] for at in starts])
        assert found.manifest.count(split) == len(windows)
        if len(windows):
            np.testing.assert_array_equal(found.inputs[split], windows[:, :-1])
            np.testing.assert_array_equal(found.labels[split], windows[:, 1:])


@pytest.mark.parametrize(
    ("encoding", "newline", "named"),
    [
        ("utf-8", "\n", None),
        ("utf-8-sig", "\r\n", None),
        ("utf-8-sig", "\r", "utf-8"),
        ("utf-16", "\r\n", "utf-16"),
        ("cp1252", "\r\n", "cp1252"),
    ],
)
def test_characters_are_numbered_in_order_however_the_file_is_saved(
    tmp_path, encoding, newline, named
):
    (file := tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    found = prepared(tmp_path, text=file, context=7, split={"validation": 0.15}, encoding=named)
    alphabet = sorted(set(TEXT))
    assert found.manifest.vocabulary.characters == "".join(alphabet)
    assert_windows(found, list(map(alphabet.index, TEXT)), 7, validation=0.15)


def test_bytes_are_those_of_utf8_and_a_limit_keeps_the_first_windows(tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT, "cp1252")
    options = {"text": file, "context": 5, "tokenizer": "bytes", "encoding": "cp1252"}
    whole = prepared(tmp_path / "whole", **options)
    assert_windows(whole, list(TEXT.encode()), 5)
    few = prepared(tmp_path / "few", **options, limit={"train": 3})
    np.testing.assert_array_equal(few.inputs["train"], whole.inputs["train"][:3])


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_of_many_pieces_has_the_tokens_of_the_whole(tmp_path, kind):
    own = write_tokenizer(tmp_path / "tokenizer.json", kind)
    text = running_text(700) + "a" * 3000 + " \n\n " * 500 + running_text(700, seed=1) + "🦉"
    ids = own.encode(text, add_special_tokens=False).ids
    for seed in range(4):
        cuts = np.sort(np.random.default_rng(seed).integers(len(text), size=20))
        pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
        parts = list(FromFile(tmp_path / "tokenizer.json").stream(pieces))
        assert len(parts) > 3
        assert np.concatenate(parts).tolist() == ids
    (file := tmp_path / "text.txt").write_text(text := text * 4, "utf-8")
    found = prepared(tmp_path, text=file, context=9, tokenizer=str(tmp_path / "tokenizer.json"))
    assert_windows(found, own.encode(text, add_special_tokens=False).ids, 9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the text is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "the text is empty"),
        (b"to be or not to be", "the test split has 4, and one window takes 9"),
        (TEXT.encode("cp1252"), "not UTF-8 text; set the dataset's `encoding`"),
        (TEXT.encode("utf-16"), "not UTF-8 text; set the dataset's `encoding`"),
        ("plain words".encode("utf-16-le"), "holds null characters"),
    ],
    ids=range(6),
)
def test_a_text_that_cannot_train_is_refused(tmp_path, content, message):
    (file := tmp_path / "text.txt").write_bytes(content)
    assert message in refusal(tmp_path, text=file, context=8)


def test_a_table_s_texts_get_special_tokens_and_are_cut_or_padded_at_their_end(tmp_path):
    own = write_tokenizer(file := tmp_path / "tokenizer.json")
    for split, count in (("train", 30), ("test", 9)):
        write_table(tmp_path / f"{split}.csv", count, seed=count)
    files = {split: tmp_path / f"{split}.csv" for split in ("train", "test")}
    found = prepared(tmp_path, csv=files, tokenizer=str(file), max_tokens=6)
    for split, count in (("train", 30), ("test", 9)):
        texts, topics = zip(*sentences(count, seed=count), strict=True)
        plain = (own.encode(text, add_special_tokens=False).ids for text in texts)
        ids = [[2, *each[:4], 3, *[-1] * 6][:6] for each in plain]
        np.testing.assert_array_equal(found.inputs[split], ids)
        assert [found.manifest.classes[label] for label in found.labels[split]] == list(topics)
    assert (found.inputs["train"] == -1).any()
    assert found.manifest.vocabulary.padding == 1
    assert re.search(r"\d+ of the 39 texts were cut short at 6 tokens", found.warnings)


def test_a_character_beyond_the_cut_need_not_be_known():
    tokenizer = Characters("ab")
    assert (tokenizer.row("abba?", 4).tolist(), tokenizer.cut) == ([0, 1, 1, 0], 1)
    with pytest.raises(CrosstrainError, match="'\\?'"):
        tokenizer.row("abb?", 4)


ROWS = ['"hi, ""you""\n there",a,train', "#tag,b,train", " spaced ,a,test"]


@pytest.mark.parametrize(
    ("encoding", "newline", "separator"),
    [("utf-8", "\n", ","), ("utf-8-sig", "\r\n", ";"), ("utf-16", "\r\n", "\t")],
)
def test_a_text_is_kept_as_it_is_written(tmp_path, encoding, newline, separator):
    table = "\n".join(["Sentence,Topic,Set", *ROWS, ""])
    table = re.sub(",(?! )", separator, table)
    (file := tmp_path / "table.csv").write_text(table, encoding, newline=newline)
    columns = {"text": "sentence", "label": "topic", "split": "set"}
    found = prepared(tmp_path, csv=file, columns=columns, tokenizer="bytes", max_tokens=20)
    rows = np.concatenate(list(found.inputs.values())).tolist()
    texts = [bytes(token for token in row if token >= 0).decode() for row in rows]
    assert texts == ['hi, "you"\n there', "#tag", " spaced "]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("text,label\nfine,a\n ,b\n", "line 3: the text is empty"),
        ("text,label\nfine,a\n#tag,\n", "line 3: the label is empty"),
        ('text,label\n"open,a\nnext,b\n"quoted",a\n', "line 2: a quote is not closed"),
        ('text,label\nfine,a\n"open,b\nnext,b\n', "line 3: a quote is not closed"),
        ("text,label\none, two,a\n", "line 2: has more cells than the header"),
        (
            "text,c1,c2\none,a,b\n",
            'columns text and label, and optionally split; found "text", "c',
        ),
        ("text,label\n", "lists no examples"),
    ],
    ids=range(7),
)
def test_a_doubtful_row_is_refused_with_its_line(tmp_path, table, message):
    (file := tmp_path / "table.csv").write_text(table)
    assert message in refusal(tmp_path, csv=file, max_tokens=4)


def test_the_tokenizer_s_content_and_each_split_s_file_are_in_the_digest(tmp_path):
    files = {split: tmp_path / f"{split}.csv" for split in ("train", "test")}
    dataset = Dataset(csv=files, tokenizer=str(tmp_path / "tokenizer.json"), max_tokens=4)
    digests = set()
    for kind, train, test in (
        (KINDS[0], 3, 3),
        (KINDS[1], 3, 3),
        (KINDS[1], 3, 4),
        (KINDS[1], 4, 3),
    ):
        if not digests or kind != KINDS[1] or len(digests) == 1:
            write_tokenizer(tmp_path / "tokenizer.json", kind)
        write_table(files["train"], train)
        write_table(files["test"], test)
        digests.add(Digests(tmp_path / "memo").of_source(dataset))
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "a.txt"}, "text needs a context"),
        ({"text": "a.txt", "context": 4, "size": 8}, "size applies only to images"),
        ({"text": "a.txt", "context": 4, "encoding": "klingon"}, "is unknown"),
        ({"folder": "a", "tokenizer": "bytes"}, "tokenizer applies only to a text source"),
        ({"csv": "a.csv", "context": 4}, "context applies only to a text source"),
        ({"csv": {"tarin": "a.csv"}}, "train"),
        ({"csv": "a.csv", "columns": {"text": "a", "label": "A"}}, "named twice"),
    ],
    ids=range(7),
)
def test_options_that_do_not_apply_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        Dataset(**options)
