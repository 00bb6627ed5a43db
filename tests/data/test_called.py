"""The user's own dataset, in plain Python. test_called_frameworks.py has the frameworks' own."""

import itertools
import random
import re
from collections import namedtuple

import numpy as np
import pytest
from data.originals import noise
from data.own_fields import stored

from crosstrain.errors import CrosstrainError
from crosstrain.importers.datasets import endless, prepare_called, reading
from crosstrain.study.datasets import Dataset

X, Y = np.arange(120.0).reshape(40, 3), np.arange(40) % 4
PAIRS = list(zip(X, Y, strict=True))
TEST = [(x + 1000, y) for x, y in PAIRS[:8]]


@pytest.fixture
def read(tmp_path, monkeypatch):
    folders = (tmp_path / f"prepared{n}" for n in itertools.count())

    def read(examples, like=None, **options):
        function = examples if callable(examples) else lambda: examples
        monkeypatch.setattr(reading, "named", lambda _: function)
        prepare_called(Dataset(call="data.py:f", **options), folder := next(folders), like=like)
        return stored(folder)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    def refusal(examples, **options):
        before = set(tmp_path.iterdir())
        with pytest.raises(CrosstrainError) as raised:
            read(examples, **options)
        assert set(tmp_path.iterdir()) == before
        return str(raised.value)

    return refusal


class Indexed:
    def __init__(self, item, count=40):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(index)


def splits(train, test=TEST):
    return {"train": train, "test": test}


@pytest.mark.parametrize("kind", [list, iter, lambda pairs: Indexed(pairs.__getitem__)])
def test_pairs_become_input_and_label_in_their_order(read, kind):
    found = read(lambda: {"train": kind(PAIRS), "val": TEST[:3], "test": TEST[3:]})
    np.testing.assert_array_equal(found.train["input"], np.float32(X), strict=True)
    np.testing.assert_array_equal(found.train["label"], Y, strict=True)
    assert found.manifest.class_counts == {"train": (40,), "validation": (3,), "test": (5,)}
    label = found.manifest.fields["label"]
    assert label.classes == ("0", "1", "2", "3")
    assert label.class_counts["validation"] == (1, 1, 1, 0)
    assert not found.warnings


@pytest.mark.parametrize(
    ("example", "names"),
    [
        (X[0], ["input"]),
        ([3, 4], ["input"]),
        ([X[0], 1], ["input", "label"]),
        (((0.5, 1.5), 1), ["input", "label"]),
        (((X[0], X[:2]), 1), ["input0", "input1", "label"]),
        (({"a": X[0], "b": 2}, 1), ["a", "b", "label"]),
        ((X[0], {"boxes": X[:2]}), ["input", "boxes"]),
        ((X[0], X[1], 1), ["field0", "field1", "field2"]),
        ({"a": {"b": 1}, "../c": [[1, 2], [3, 4]]}, ["a/b", "../c"]),
        (namedtuple("Row", "x y")(X[0], 1), ["x", "y"]),
    ],
)
def test_the_parts_of_an_example_are_named(read, example, names):
    assert list(read([example] * 5).manifest.fields) == names


def test_values_survive_in_compact_types(read):
    example = {
        "bytes": np.array([0, 255]),
        "signed": [-1, 255],
        "tokens": np.uint16([0, 50256]),
        "huge": [2**40, -5],
        "flags": [True, False],
        "half": np.float16([0.5, 2]),
    }
    found = read([example | {"text": "hello", "id": 2**40 + n} for n in range(5)])
    types = ["uint8", "int16", "int32", "int64", "bool", "float32", "int64"]
    assert [each.dtype for each in found.manifest.fields.values()] == types
    for name, values in example.items():
        assert found.train[name][0].tolist() == list(values)
    assert not found.manifest.fields["id"].classes
    assert 'left out: "text"' in found.warnings
    assert '"huge" has whole numbers beyond 32 bits' in found.warnings


def test_masks_and_vectors_of_labels_have_classes_but_no_counts(read):
    mask = np.array([[0, 2], [255, 1]])
    found = read([{"mask": mask, "tags": np.float32([0, 1, 1]), "x": X[0]}] * 5).manifest
    assert [e.classes for e in found.fields.values()] == [("0", "1", "2"), ("0", "1"), ()]
    assert found.ignore == 255
    assert not any(each.class_counts for each in found.fields.values())


def test_class_names_must_be_the_same_in_all_splits(read, refusal):
    train, test = Indexed(PAIRS.__getitem__), Indexed(TEST.__getitem__, 8)
    train.classes = list("abcde")
    found = read(splits(train, test))
    assert found.manifest.fields["label"].classes == tuple("abcde")
    assert 'no example in any split: "e"' in found.warnings
    test.classes = list("abde")
    assert "give all splits the same classes" in refusal(splits(train, test))


def test_fields_are_padded_to_the_longest_of_any_split(read, refusal):
    def rows(*lengths):
        return [{"ids": [0] * n, "mel": np.ones((2, n + 1)), "label": 0} for n in lengths]

    data = splits(rows(2, 0, 1), rows(3))
    assert refusal(data) == (
        'train[1]: the field "ids" has the shape (0,), but (2,) in train[0]; give it one shape, or '
        "pad it with `pad: {ids: 0}`"
    )
    found = read(data, pad={"ids": -100, "mel": 0.5})
    assert found.train["ids"].tolist() == [[0, 0, -100], [-100] * 3, [0, -100, -100]]
    assert found.train["mel"][1].tolist() == [[1, 0.5, 0.5, 0.5]] * 2
    assert found.train["ids_length"].tolist() == [2, 0, 1]
    assert found.train["mel_length"].tolist() == [3, 1, 2]
    assert "cannot be padded with 0.5" in refusal(data, pad={"ids": 0.5, "mel": 0})
    assert 'did you mean "input"' in refusal(PAIRS, pad={"inputs": 0})


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (lambda: (X[0, :2], 1), 'test[5]: the field "input" has the shape (2,), but (3,)'),
        (lambda: (X[:2], 1), 'test[5]: the field "input" has the shape (2, 3)'),
        (lambda: (X[0] * np.nan, 1), 'test[5]: the field "input" holds NaN'),
        (lambda: (X[1] * 1e300, 1), 'test[5]: the field "input" holds NaN, or a value that is inf'),
        (lambda: (X[0], 1.5), 'the field "label" holds floats in test[5], but whole numbers'),
        (lambda: (X[0], "cat"), 'test[5]: the field "label" is text'),
        (lambda: (X[0], None), 'test[5]: the field "label" is None'),
        (lambda: {"input": X[0]}, 'test[5]: the field "label" is missing'),
        (lambda: {"input": X[0], "label": 1, "z": 1}, 'test[5]: the field "z" holds numbers'),
        (lambda: ([[1], [2, 3]], 1), 'test[5]: the field "input" is a list that makes no array'),
        (lambda: (X[0] * 1j, 1), 'test[5]: the field "input" is a ndarray that makes no array'),
        (lambda: 1 / 0, "test[5]: the dataset's own code failed"),
    ],
)
@pytest.mark.parametrize("is_indexed", [True, False])
def test_a_bad_example_is_named(refusal, bad, words, is_indexed):
    test = Indexed(lambda n: bad() if n == 5 else TEST[n], 8)
    assert words in refusal(splits(PAIRS, test if is_indexed else (test[n] for n in range(8))))


def test_a_failure_shows_the_users_frames_and_none_of_ours(refusal):
    def examples():
        yield from PAIRS
        import einops_or_the_like  # noqa: F401

    said = refusal(examples)
    assert said.startswith("train[40]: ")
    assert re.findall(r'File ".*?(\w+\.py)"', said) == ["test_called.py"]
    assert "add it to the dataset's `packages`" in said


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (None, "returns None; return a mapping"),
        ((PAIRS, TEST), "returns a tuple; return a mapping"),
        ({"trian": PAIRS}, 'no "train" split, but "trian"'),
        ({"train": PAIRS, "val": TEST, "dev": TEST}, "two validation splits"),
        ({"train": (X, Y)}, "train: it is a tuple of whole columns"),
        ({"train": {"x": X, "y": Y}}, "train: it is a dict of whole columns"),
        (splits(PAIRS, []), "test: it has no examples"),
        (splits(PAIRS, 3), "test: it is a int, which gives no examples"),
        (["some", "words"], "train[0]: it has no field of numbers"),
    ],
)
def test_what_is_no_dataset_is_explained(refusal, returned, words):
    assert words in refusal(returned)


def forever():
    while True:
        yield PAIRS[0]


def counting():
    for n in itertools.count():
        yield X[0] + n, 0


@pytest.mark.parametrize(
    "make",
    [
        forever,
        counting,
        lambda: itertools.cycle(PAIRS),
        lambda: itertools.repeat(PAIRS[0]),
        lambda: (each for each in forever()),
        lambda: iter(lambda: PAIRS[0], None),
    ],
)
def test_an_endless_dataset_is_refused(refusal, monkeypatch, make):
    monkeypatch.setattr(endless, "SUSPECT_ITEMS", 50)
    monkeypatch.setattr(endless, "MOST_ITEMS", 200 if "callable" in repr(make()) else 10**9)
    assert re.match(r"train.*: the dataset (is|seems) endless", refusal(lambda: splits(make())))


def test_a_bounded_part_of_an_endless_generator_is_read(read, monkeypatch):
    monkeypatch.setattr(endless, "SUSPECT_ITEMS", 50)
    assert read(lambda: splits(itertools.islice(counting(), 90))).manifest.count("train") == 90


def test_plain_batches_are_known_by_their_short_last_one(read, refusal):
    def batches(x, y):
        return ((x[n : n + 16], y[n : n + 16]) for n in range(0, len(x), 16))

    found = read(lambda: splits(batches(X, Y), batches(X[:5] + 0.5, Y[:5])))
    np.testing.assert_array_equal(found.train["input"], X)
    assert found.manifest.count("test") == 5
    assert "taken for batches" in found.warnings
    assert "each item has 16 labels" in read(splits(*[list(batches(X[:32], Y[:32]))] * 2)).warnings
    sentences = [(X[:n], Y[:n]) for n in (5, 3, 4)]
    assert "pad it with" in refusal(sentences)
    assert read(splits(sentences, sentences[:1]), pad={"input": 0, "label": 0}).count == 3


def jittered(draw):
    return lambda: splits(Indexed(lambda n: (X[n] + draw(), Y[n])))


def with_generator(make):
    def examples():
        generator = make()
        return splits((x + generator.random(), y) for x, y in PAIRS)

    return examples


def with_seeded_state():
    return jittered(np.random.default_rng(0).random)()


RANDOM = [
    jittered(np.random.random),
    jittered(random.random),
    jittered(lambda: np.random.default_rng().random()),
    jittered(lambda: np.random.RandomState().rand()),
    with_generator(lambda: np.random),
    with_generator(lambda: np.random.default_rng()),
    with_generator(random.Random),
    with_seeded_state,
]


@pytest.mark.parametrize("examples", RANDOM)
def test_random_augmentation_needs_draws_which_are_seeded(read, refusal, examples):
    said = refusal(examples)
    assert said.startswith('train: the field "input" changes from one pass to the next')
    assert "`draws: N`" in said
    one, other = (read(examples, draws=3) for _ in range(2))
    np.testing.assert_array_equal(one.train["input"], other.train["input"])
    assert (one.manifest.draws, one.count) == (3, 40)
    added = one.train["input"].reshape(3, 40, 3) - X
    assert ((added >= 0) & (added <= 1)).all()
    assert len(np.unique(added[:, :, 0].round(4))) > 100
    assert one.manifest.fields["label"].class_counts["train"] == (10,) * 4


def shuffled(jitter):
    order = np.random.permutation(40)
    return ((X[n] + jitter * np.random.random(), Y[n]) for n in order)


class Shuffling:
    def __init__(self, jitter):
        self.jitter = jitter

    def __iter__(self):
        return shuffled(self.jitter)


def test_a_changed_order_is_no_augmentation(read):
    assert sorted(read(splits(Shuffling(0))).train["input"].tolist()) == X.tolist()
    assert "every pass gives the same examples" in read(splits(Shuffling(0)), draws=2).warnings


@pytest.mark.parametrize("is_indexed", [True, False])
def test_no_draw_of_a_held_out_example_is_trained_on(read, is_indexed):
    def examples():
        data = Indexed(lambda n: (X[n] + np.random.random(), Y[n]))
        return data if is_indexed else (data[n] for n in np.random.permutation(40))

    found = read(examples, draws=3, split={"validation": 0.1}, limit={"train": 20})
    rows = {split: (each["input"][:, 0] // 3).tolist() for split, each in found.fields.items()}
    assert rows["train"] == rows["train"][:20] * 3
    assert len({*rows["train"], *rows["validation"], *rows["test"]}) == 20 + 4 + 8
    assert found.manifest.fields["label"].class_counts["test"] == (2, 2, 2, 2)


def test_draws_that_change_places_cannot_be_split(read, refusal):
    assert "would also be trained on" in refusal(Shuffling(1), draws=2)
    assert read(splits(Shuffling(1)), draws=2).count == 40


def test_a_limit_spares_reading_a_large_dataset(read):
    found = read(splits(Indexed(lambda n: (X[0] + n, n % 2), 10**9)), limit={"train": 10})
    assert found.manifest.fields["label"].class_counts["train"] == (5, 5, 0, 0)


def test_examples_in_two_splits_are_warned_of(read):
    assert (
        "3 of the 11 test examples are identical" in read(splits(PAIRS, TEST + PAIRS[:3])).warnings
    )


def test_other_examples_are_held_to_a_trained_models_fields(read, refusal):
    def rows(*lengths, label=1):
        return [{"label": label, "ids": noise(n), "new": 1.5} for n in lengths]

    pad = {"ids": 0}
    trained = read([{"ids": [300] * n, "label": n % 3} for n in range(1, 7)], pad=pad).manifest
    found = read({"validation": rows(2, 3)}, like=trained, pad=pad)
    assert list(found.fields) == ["test"]
    assert found.manifest.fields.keys() == trained.fields.keys()
    assert found.manifest.fields["label"].class_counts == {"test": (0, 2, 0)}
    assert found.fields["test"]["ids"].tolist()[0] == [*noise(2), 0, 0, 0, 0]
    assert found.fields["test"]["ids"].dtype == np.int16
    assert "but the model was trained on (6,)" in refusal(rows(7), like=trained, pad=pad)
    assert "trained on whole numbers" in refusal(rows(2, label=0.5), like=trained, pad=pad)
    assert 'trained with a field "ids"' in refusal(PAIRS, like=trained)
