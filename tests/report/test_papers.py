"""Tables and figures for papers. `make test-latex` compiles them."""

import re

import pytest
from harness.support import run
from harness.synthetic import Study, benchmarked, everything, four_frameworks, two_presets

from crosstrain.report.aggregate import write_report
from crosstrain.report.analysis import analyse
from crosstrain.report.render.latex import as_latex, escaped
from crosstrain.report.render.table import as_csv, as_markdown
from crosstrain.report.render.tables import paper_tables
from crosstrain.report.runs import read_source

ODD = r"[a]_b & \input{c} $#^~--×"


def tables_of(study):
    return {table.name: table for table in paper_tables(analyse([read_source(study.save())]))}


def test_a_name_stays_text():
    assert escaped(ODD) == (
        r"{[}a{]}\_b \& \textbackslash{}input\{c\} \$\#\textasciicircum{}\textasciitilde{}"
        r"-{}-$\times$"
    )


def test_a_constant_column_becomes_a_note_but_stays_in_the_csv(tmp_path):
    table = tables_of(two_presets(tmp_path))["scores"]
    header, *_, note = as_markdown(table).splitlines()
    assert "Top-5" not in header and "Top-5 (%): 100.00" in note
    assert as_latex(table).count("Top-5") == 1
    assert "top5" in as_csv(table)


def test_each_experiments_best_is_bold_unless_all_tie_or_it_is_marked(tmp_path):
    study = Study(tmp_path).add(speeds=[2000]).add("base", "paddle", [1000], 0.95)
    study.add("other", speeds=[300], marks={0: ["disturbed"]}).add("other", "paddle", [100])
    table = tables_of(study)["results"].only("experiment", "framework", "accuracy", "samples_per_s")
    assert re.findall(r"\\textbf\{(.*?)\}", as_latex(table)) == ["2,000", "95.00"]
    assert re.findall(r"\*\*(.*?)\*\*", as_markdown(table)) == ["2,000", "95.00"]


def test_a_caveat_stands_once_and_only_under_a_table_that_it_touches(tmp_path):
    study, marks = Study(tmp_path), {0: ["disturbed"]}
    for name in "abcde":
        study.add(name, marks=marks if name != "e" else {})
    tables = tables_of(study)
    assert as_markdown(tables["results"]).count("disturbed") == 1
    assert "disturbed" not in as_markdown(tables["scores"])


def long_names(folder):
    study = Study(folder)
    for experiment in ("W" * 90, ODD, "a long name that has to wrap over several lines, at least"):
        for framework in ("M" * 40, "paddle"):
            forged = {"name": experiment, "declared_as": experiment}
            study.add("base", framework, [1e7, 2e7, 3e7], validation=0.0, forged=forged)
    return study.time()


@pytest.mark.latex
@pytest.mark.parametrize(
    "study",
    [
        four_frameworks,
        long_names,
        lambda folder: everything(folder, (1e-4, 3e-4, 1e-3, 0.01, 0.1), (32, 64, 128)).time(),
        lambda folder: benchmarked(folder, "Laptop", failing=["rerun"]),
        lambda folder: Study(folder).add(),
    ],
)
def test_every_table_and_figure_fits_an_article(tmp_path, study):
    written = write_report(study(tmp_path).save())
    tables, figures = (
        [path.relative_to(tmp_path) for path in written if path.suffix == suffix]
        for suffix in (".tex", ".pdf")
    )
    body = [rf"\sbox0{{\input{{{each}}}}}\typeout{{WIDTH {each} \the\wd0}}" for each in tables]
    body += [rf"\begin{{center}}\input{{{each}}}\end{{center}}" for each in tables]
    body += [
        rf"\noindent\includegraphics[width=\linewidth,height=\textheight,keepaspectratio]{{{each}}}\par"
        for each in figures
    ]
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([start, *body, r"\end{document}"]))
    log = run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path).stdout
    widths = {name: float(width) for name, width in re.findall(r"WIDTH (\S+) ([\d.]+)pt", log)}
    assert len(widths) == len(tables) >= 4
    assert {name: width for name, width in widths.items() if width > 345} == {}
    assert re.findall(r"Overfull.*", log) == []
