"""python -m benchmarks.publish PART...: runs each part's suites into results/local/PART, and writes results/PART.

What is stored or published already is not run again, so an interrupted command resumes.
"""

import argparse
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from PIL import Image

import saddlebench as sb
from saddlebench.analysis.published_cells import compact_cell
from saddlebench.report.csv_export import render_csv
from saddlebench.report.document import ContentBlock, FigureReference, ReportDocument
from saddlebench.report.figure_index import write_plots
from saddlebench.report.html import render_html
from saddlebench.report.markdown_pages import write_linked_pages
from saddlebench.schema.cell_record import CellResult
from saddlebench.schema.rate_record import RateRecord
from saddlebench.store.published_archive import serialize_archive

RESULTS = Path(__file__).parents[1] / "results"
_COMPRESSION_LEVEL = 19


class SuiteRun(NamedTuple):
    suite: str
    is_tuned: bool = False

    @property
    def name(self) -> str:
        return f"{self.suite}-tuned" if self.is_tuned else self.suite


class PublicationSpec(NamedTuple):
    runs: tuple[SuiteRun, ...]
    figures: str
    """A pattern for the names of those that are published."""
    has_page: bool = False
    has_csv: bool = True
    has_images: bool = False


_OTHER_SETTINGS = ("bytes", "cross-device", "decentralized", "byzantine")
PARTS = {
    "leaderboard": PublicationSpec(
        (
            SuiteRun("leaderboard"),
            SuiteRun("leaderboard", is_tuned=True),
            *(SuiteRun(f"leaderboard-{setting}") for setting in _OTHER_SETTINGS),
        ),
        r"^profiles-(defaults|tuned)$",
        has_page=True,
        has_csv=False,
    ),
    "leaderboard-mnist": PublicationSpec(
        (SuiteRun("leaderboard-mnist", is_tuned=True),),
        r"-(exchanges|steps|checkpoints|labels|tuning)$",
        has_page=True,
        has_images=True,
    ),
    "liao": PublicationSpec((SuiteRun("liao"), SuiteRun("liao", is_tuned=True)), r"kkt_residual-(exchanges|steps)$"),
    "sharma": PublicationSpec((SuiteRun("sharma"),), r"(worst_class|robust)_accuracy-exchanges$"),
    "rates": PublicationSpec((), r"^rates-(local-adaseg|local-sgda|momentum-local-sgda)"),
}


def publish_part(name: str) -> None:
    part, target = PARTS[name], RESULTS / name
    runs = {
        run.name: sb.run(run.suite, tune=run.is_tuned, out=RESULTS / "local" / name, mlflow=False) for run in part.runs
    }
    rates = sb.rates(out=RESULTS / "local/rates", mlflow=False).rates if name in ("rates", "leaderboard") else []
    write_part(runs, rates, part, target)


def write_part(
    runs: Mapping[str, sb.Results], rates: Sequence[RateRecord], part: PublicationSpec, target: Path
) -> None:
    """Replaces the files in `target`. Each of `runs` gets an archive of its name, and the reports show all."""
    archives = {
        name: [
            compact_cell(cell)._replace(files=cell.files if part.has_images else {})
            for cell in (*results.cells, *results.controls)
        ]
        for name, results in runs.items()
    }
    _write_archives(archives, target)
    _write_reports(sb.Results([cell for cells in archives.values() for cell in cells], rates), part, target)


def _write_archives(archives: Mapping[str, Sequence[CellResult]], target: Path) -> None:
    contents = {
        target / f"published/{name}.parquet": serialize_archive(cells, _COMPRESSION_LEVEL)
        for name, cells in archives.items()
    }
    for file, content in contents.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    for file in set(target.glob("published/*.parquet")) - contents.keys():
        file.unlink()


def _write_reports(results: sb.Results, part: PublicationSpec, target: Path) -> None:
    """The rates appear in the page. The other formats have them only if there are no cells."""
    for name in ("figures", "families", "tasks"):
        shutil.rmtree(target / name, ignore_errors=True)
    (target / "figures").mkdir(parents=True)
    if part.has_page:
        (target / "leaderboard.html").write_text(render_html(results), encoding="utf-8")
    if results.cells:
        results = sb.Results([*results.cells, *results.controls])
    document = ReportDocument.from_results(results, _write_figures(results, part.figures, target))
    (target / "leaderboard.md").write_text(write_linked_pages(document, results.boards, target), encoding="utf-8")
    if part.has_csv:
        (target / "leaderboard.csv").write_text(render_csv(results), encoding="utf-8")


def _write_figures(results: sb.Results, pattern: str, target: Path) -> list[ContentBlock]:
    """Keeps only the PNG files, with 128 colors."""
    shown = []
    with TemporaryDirectory() as directory:
        for block in write_plots(results, Path(directory), lambda plot: bool(re.search(pattern, Path(plot.path).name))):
            assert isinstance(block.content, FigureReference)
            file = f"{block.content.path}.png"
            image = Image.open(Path(directory, file)).convert("RGB")
            image.quantize(128, Image.Quantize.FASTOCTREE).save(target / file, optimize=True)
            shown.append(replace(block, content=block.content._replace(main=True)))
    return shown


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for chosen in parser.parse_args().parts:
        publish_part(chosen)
