from crosstrain.inference.predicting import COLUMNS, as_table


def test_one_long_text_does_not_pad_the_other_rows():
    texts = ["short", "a little longer", "long " * 20_000]
    lines = list(as_table([COLUMNS, *((text, 1, "yes", 0.5) for text in texts)]))
    assert lines[1] == "short               1  yes         0.5000"
    assert len(lines[2]) == len(lines[1]) and lines[3].startswith(texts[2])
