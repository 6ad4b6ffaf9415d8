import re
import subprocess
from html.parser import HTMLParser

import pytest

from reid.report.build import build_report, write_report
from reid.report.document import BulletList, Cell, Document, Section, Table
from reid.report.markup import render_document
from tests.report.fabricated import fabricate_sweep

HOSTILE_TEXT = r"[<script>a</script> | *b* \input{x} 50% $_#&~^--"


def compile_latex(directory, file_name):
    """Fails if pdflatex is not installed. Returns the log."""
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", file_name]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0, process.stdout[-2000:]
    return process.stdout


def test_render_document_escapes_user_text():
    text = HOSTILE_TEXT
    table = Table(text, [text, text], [[Cell(text), Cell(text, text, "best")]], note=text, column_groups=[text])
    files = render_document(Document(text, [text], [Section(text, [table, BulletList(text, [text])])]))
    texts, parser = [], HTMLParser()
    parser.handle_data = texts.append
    parser.feed(files["report.html"].decode())
    assert texts.count(text) == 15
    assert rb"\[\<script\>a\</script\> \| \*b\* \\input" in files["report.md"]
    assert b"<script>" not in files["report.md"]
    (table_path,) = [path for path in files if path.startswith("tables/")]
    assert re.fullmatch(r"tables/[a-z0-9-]+\.tex", table_path)
    assert rb"\textbackslash{}input\{x\} 50\% \$\_\#\&" in files[table_path]


def test_split_into_panels_keeps_label_columns_and_groups():
    values = [str(index) for index in range(10)]
    table = Table("", ["method", *values], [[Cell(text) for text in ("a", *values)]], column_groups=list("vwxyz"))
    assert [(panel.column_groups, panel.text_rows) for panel in table.split_into_panels()] == [
        (["v", "w", "x"], [["a", *values[:6]]]),
        (["y", "z"], [["a", *values[6:]]]),
    ]


@pytest.mark.slow
def test_latex_compiles_within_page_for_many_methods_and_weathers(workspace_root, workspace, load_results):
    methods = {f"method_{index}": 60 + 4 * index for index in range(8)}
    weathers = {"clean": 0} | {
        f"{kind}:{level}": 8 * level for kind in ("fog", "rain", "glare") for level in range(1, 6)
    }
    fabricate_sweep(workspace_root, methods, weathers, labels={"method_0": HOSTILE_TEXT + " (λ = 0.5, Δβ → é)"})
    files = build_report(load_results(), attributes=["size"]).files
    write_report(workspace_root, "study", files)
    directory = workspace / "sweeps/study/report"
    assert "Overfull" not in compile_latex(directory, "report.tex")

    tables = [path for path in files if path.startswith("tables/")]
    assert all(rb"$\pm$ is the" in files[path] for path in tables if rb"$\pm$" in files[path])
    inputs = "\n\n".join(f"\\input{{{path}}}" for path in tables)
    preamble = r"\documentclass{article}\usepackage{booktabs, graphicx}\begin{document}"
    (directory / "paper.tex").write_text(f"{preamble}\n{inputs}\n\\end{{document}}\n")
    compile_latex(directory, "paper.tex")
