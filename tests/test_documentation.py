"""The manual's examples run, its links resolve, and the API reference is current."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from engine_helpers import REPOSITORY

from saddlebench.plugins.registry import ALGORITHMS, TASKS

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "name", ["README.md", *(f"docs/{n}.md" for n in ("tutorial", "running", "rates", "gate", "reports", "federation"))]
)
@pytest.mark.slow
def test_examples_run(name, cli, write, program):
    page = REPOSITORY / name
    shutil.copytree(REPOSITORY / "docs/examples", "docs/examples")
    commands = [
        line for line in "".join(extract_code_blocks(page, "sh")).splitlines() if line.startswith("saddlebench ")
    ]
    commands += [
        f"saddlebench run {write('suite.toml', text)} --no-mlflow" for text in extract_code_blocks(page, "toml")
    ]
    assert commands
    for command in commands:
        assert cli("", *shlex.split(command)[1:]).exit_code == 0, command
    for code in extract_code_blocks(page, "python"):
        exec(code, {"__name__": "__main__"})
    for directory, file in re.findall(
        r"^\(cd (\S+) && pdflatex (\S+)\)$", page.read_text(encoding="utf-8"), re.MULTILINE
    ):
        subprocess.run([program("pdflatex"), "-halt-on-error", file], cwd=directory, check=True, capture_output=True)


def test_compression_example_runs(run):
    exec(*extract_code_blocks(REPOSITORY / "docs/methods.md", "python"), {"__name__": "__main__"})
    dense, sparse = (run(algorithms=name).leaderboard().bytes_sent[0] for name in ("sagda", "compressed-sagda"))
    assert sparse < dense


def test_manual_names_every_method_and_task():
    for page, registry in (("methods", ALGORITHMS), ("tasks", TASKS)):
        text = (REPOSITORY / f"docs/{page}.md").read_text(encoding="utf-8")
        assert [entry.name for entry in registry if f"`{entry.name}`" not in text] == []


def test_example_task_is_solved(run):
    plugin = REPOSITORY / "docs/examples/my_quadratic.py"
    results = run(algorithms="local-adaseg", tasks="my-quadratic", plugins=plugin, steps=900)
    assert results.leaderboard().distance[0] < 0.02


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not Path(page.parent, target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_end_with_blank_line(page):
    """Markdown renders a line of text that directly follows a table as another row."""
    assert re.findall(r"^\|.*\|\n([^|\n].*)", page.read_text(encoding="utf-8"), re.MULTILINE) == []


def test_api_reference_matches_docstrings():
    expected = runpy.run_path(REPOSITORY / "docs/generate_api.py")["render_reference"]()
    assert (REPOSITORY / "docs/api.md").read_text(encoding="utf-8") == expected, "run python docs/generate_api.py"


def test_method_tables_match_declarations():
    expected = runpy.run_path(REPOSITORY / "docs/generate_method_tables.py")["render_page"]()
    actual = (REPOSITORY / "docs/methods.md").read_text(encoding="utf-8")
    assert actual == expected, "run python docs/generate_method_tables.py"


def test_ci_runs_readmes_test_command():
    assert extract_code_blocks(PAGES[0], "sh")[1] in (REPOSITORY / ".ci/run").read_text()
