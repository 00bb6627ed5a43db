"""A table as LaTeX that fits the text of `article`, and needs no package but booktabs.

Nothing is scaled, which would make a wide table illegible. Intervals move under their figures, and
names wrap; a table that is still too wide or too long is cut into several.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from crosstrain.report.render.table import NAMES, Column, Figure, Row, Table, text_of

# In points, at the size that `_SETUP` chooses.
TEXT_WIDTH, _GAP, _LINES_A_PAGE = 345, 8, 42
_SETUP = r"\begingroup\fontsize{9}{11}\selectfont\setlength{\tabcolsep}{4pt}%"
_SMALL = r"\fontsize{7}{9}\selectfont"
_WIDTHS = {
    **dict.fromkeys("ijlftrI.,:;'()[]! ", 3.7),
    **dict.fromkeys("0123456789–acegosz", 4.7),
    **dict.fromkeys("bdhknpquvxy_/", 5.2),
    **dict.fromkeys("MW", 9.6),
}
_OTHER_WIDTH, _BOLD, _DETAIL = 7.8, 1.16, 0.87
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as part of the \\ or the rule before it.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
        "·": r"$\cdot$",
        "†": r"\dag{}",
        "\0": "{}",
        "\1": r"\allowbreak{}",
    }
)


def escaped(text: str) -> str:
    return re.sub("-(?=-)", "-\0", text).translate(_ESCAPES)


def _width(text: str) -> float:
    """Estimate the width in points, erring on the wide side for Computer Modern."""
    return sum(_WIDTHS.get(character, _OTHER_WIDTH) for character in text)


def _wrapped(text: str, width: float, side: str = "right", base: str = "t") -> str:
    if _width(text) <= width:
        return escaped(text)
    # A word may break after a comma or a sign, and anywhere if it would not fit a line.
    pieces = re.split(r"(?<=[ =_/])|(?<=[,.])(?=\D)", text)
    broken = "\1".join("\1".join(p) if _width(p.rstrip()) > width else p for p in pieces)
    body = escaped(broken.replace(" \1", " "))
    return rf"\parbox[{base}]{{{width:.0f}pt}}{{\ragged{side}\strut {body}\strut}}"


@dataclass(frozen=True)
class _Layout:
    table: Table
    stacks: bool
    """Each interval stands under its figure."""
    widest_text: float

    def width(self, column: Column) -> float:
        cells = max(self._cell_width(row, column) for row in self.table.rows)
        word = min(self.widest_text, max(map(_width, column.title.split())))
        return round(max(cells, word, min(_width(column.title), self.widest_text / 2))) + 1

    def total(self, columns: Sequence[Column]) -> float:
        return sum(map(self.width, columns)) + _GAP * (len(columns) - 1)

    def _cell_width(self, row: Row, column: Column) -> float:
        cell, marks = row.get(column.key), _width(self.table.marks(row, column))
        if not isinstance(cell, Figure):
            return min(_width(text_of(cell)), self.widest_text) + marks
        value = _width(cell.text) * (_BOLD if cell.is_best else 1) + marks
        detail = _width(f" ({cell.detail})") * _DETAIL if cell.detail else 0
        return max(value, detail) if self.stacks else value + detail

    def cell(self, row: Row, column: Column) -> str:
        cell, marks = row.get(column.key), self.table.marks(row, column)
        after = f"$^{{{marks}}}$" if marks else ""
        if not isinstance(cell, Figure):
            return _wrapped(text_of(cell), self.widest_text) + after
        value = (
            rf"\textbf{{{escaped(cell.text)}}}" if cell.is_best else escaped(cell.text)
        ) + after
        detail = rf"{{{_SMALL}({escaped(cell.detail)})}}"
        if not cell.detail:
            return value
        return (
            rf"\vtop{{\halign{{\hfil#\cr\strut {value}\cr\strut{detail}\cr}}}}"
            if self.stacks
            else f"{value} {detail}"
        )

    def lines(self, row: Row) -> int:
        texts = (text_of(c) for each in self.table.shown if isinstance(c := row.get(each.key), str))
        wrapped = max((_width(text) / self.widest_text * 1.3 for text in texts), default=0)
        return max(1 + self.stacks, int(wrapped) + 1)


def as_latex(table: Table) -> str:
    table = table.varying()
    tries = ((False, 150), (True, 150), (True, 100), (True, 70))
    layouts = [_Layout(table, *each) for each in tries]
    fitting = (each for each in layouts if each.total(table.shown) <= TEXT_WIDTH)
    layout = next(fitting, layouts[-1])
    parts = [(columns, rows) for columns in _across(layout) for rows in _down(layout)]
    pieces = [_tabular(layout, *each, is_last=each is parts[-1]) for each in parts]
    if len(pieces) > 1:
        # Inside a box such as \resizebox's, only a \vbox stacks them.
        stacked = "\n\\par\\medskip\\noindent\n".join(pieces)
        pieces = [rf"\ifhmode\ifinner\vbox\fi\fi{{\noindent{chr(10)}{stacked}\par}}"]
    return f"{_SETUP}\n{pieces[0]}%\n\\endgroup\\unskip%\n"


def _across(layout: _Layout) -> Iterator[list[Column]]:
    """Each part repeats the names."""
    names = [each for each in layout.table.shown if each.key in NAMES][:3]
    part = list(names)
    for column in (each for each in layout.table.shown if each not in names):
        if part != names and layout.total([*part, column]) > TEXT_WIDTH:
            yield part
            part = list(names)
        part.append(column)
    yield part


def _down(layout: _Layout) -> Iterator[list[Row]]:
    part, lines = list[Row](), 0
    for row in layout.table.rows:
        if part and lines + layout.lines(row) > _LINES_A_PAGE:
            yield part
            part, lines = [], 0
        part.append(row)
        lines += layout.lines(row)
    yield part


def _tabular(layout: _Layout, columns: Sequence[Column], rows: Sequence[Row], is_last: bool) -> str:
    alignment = "".join("r" if column.numeric else "l" for column in columns)
    titles = (
        _wrapped(text_of(c.title), layout.width(c), "left" if c.numeric else "right", "b")
        for c in columns
    )
    lines = [rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule"]
    lines += [" & ".join(titles) + r" \\", r"\midrule"]
    lines += [" & ".join(layout.cell(row, column) for column in columns) + r" \\" for row in rows]
    lines.append(r"\bottomrule")
    room = max(150, 0.85 * layout.total(columns))
    for number, note in layout.table.footnotes if is_last else ():
        text = (f"$^{{{number}}}$" if number else "") + _wrapped(text_of(note), room)
        lines.append(rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{{_SMALL} {text}}} \\")
    return "\n".join([*lines, r"\end{tabular}"])
