"""`pack` and `verify`, on valid packages and on packages that were edited with their checksums recomputed."""

import json
import random
import shutil
import zipfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from engine_helpers import REPOSITORY

import saddlebench as sb
from saddlebench.commands import verify as verify_module
from saddlebench.commands.cell_rerun import RerunResult
from saddlebench.store import submission_archive
from saddlebench.store.submission_archive import (
    Submission,
    compute_source_checksums,
    list_members,
    read_members,
    serialize_members,
    unpack_submission,
)

pytestmark = pytest.mark.slow

PLUGIN = (REPOSITORY / "docs/examples/my_extragradient.py").read_text().replace("sb.tuned(0.05", "sb.tuned(RATE")
SUITE = 'tasks = ["bilinear[n=3]", "quadratic"]\nseeds = 4\nrounds = 6\ncalls = 6\n'
ADAM_PLUGIN = """
import saddlebench as sb
from saddlebench.algorithms.local_adam import LocalAdam

@sb.register_algorithm("my-adam")
class MyAdam(LocalAdam):
    lr: float = 0.3
"""
QUIET = {"jobs": 1, "progress": False}


@pytest.fixture(scope="module")
def submitter_directory(tmp_path_factory):
    """A plugin with a helper package, and its packed results: `suite.zip` of a suite, and `tuned.zip` of one cell."""
    directory = tmp_path_factory.mktemp("submitter")
    with chdir(directory):
        Path("method_helpers").mkdir()
        Path("method_helpers/__init__.py").touch()
        Path("method_helpers/constants.py").write_text("RATE = 0.05\n")
        Path("mine.py").write_text(f"from method_helpers.constants import RATE\n{PLUGIN}")
        Path("suite.toml").write_text(SUITE)
        request = {"plugins": "mine.py", "mlflow": False, **QUIET}
        sb.run("suite.toml", algorithms=["my-extragradient", "mb-ump"], out="out", **request)
        sb.pack("out", "mine.py", suite="suite.toml", out="suite.zip")
        tuning = {"tune": True, "trials": 8, "tuning_seeds": 2}
        sb.run("suite.toml", algorithms="my-extragradient", tasks="bilinear", out="tuned", **tuning, **request)
        sb.pack("tuned", "mine.py", out="tuned.zip")
    return directory


@pytest.fixture(autouse=True)
def copy_submitter_files(submitter_directory, tmp_path):
    shutil.copytree(submitter_directory, tmp_path, dirs_exist_ok=True)


def edit_package(file, edit_cells=list, edit_sources=dict):
    """Rewrite `file` with valid keys, checksums and manifest."""
    with TemporaryDirectory() as directory:
        manifest, sources, cells = unpack_submission(Path(file), Path(directory))
    cells, sources = edit_cells(cells), edit_sources(sources)
    fields = {"cells": [cell.record.name for cell in cells], "sources": compute_source_checksums(sources)}
    Path(file).write_bytes(
        serialize_members(list_members(Submission(manifest.model_copy(update=fields), sources, cells)))
    )


def replace_record(cell, **fields):
    return cell._replace(record=cell.record.model_copy(update=fields))


def change_processor(cell):
    return replace_record(cell, provenance=cell.record.provenance | {"cpu": "another"})


def scale_final_values(cell, columns, factor):
    curves = cell.curves.copy()
    is_final = curves["step"] == curves["step"].max()
    for name in columns:
        curves.loc[is_final, name] = (curves.loc[is_final, name] * factor).astype(curves[name].dtype)
    return cell._replace(curves=curves)


def assert_rejected(file, message, **options):
    report = sb.verify(file, **options, **QUIET)
    assert not report
    assert message in str(report)


def test_commands_pack_and_verify_without_the_submitters_files(cli, tmp_path):
    assert cli("pack out --plugin mine.py --suite suite.toml").exit_code == 0
    members = read_members(Path("submission.zip"))
    assert not [name for name, content in members.items() if str(tmp_path.parent).encode() in content]
    shutil.rmtree("method_helpers")
    Path("mine.py").unlink()
    result = cli("verify submission.zip --suite suite.toml --jobs 1")
    assert result.exit_code == 0
    assert result.output.startswith("Warning: verification runs the Python code")
    assert "Reran 2 of 2 cells: 2 same" in result.stdout
    shutil.unpack_archive("submission.zip", "unpacked")
    assert list(sb.load("unpacked/results").leaderboard().algorithm) == ["my-extragradient"] * 2


def test_tuned_cell_passes_with_other_dependencies_and_processor():
    edit_package("tuned.zip", lambda cells: list(map(change_processor, cells)))
    members = read_members(Path("tuned.zip"))
    members["submission.json"] = members["submission.json"].replace(b'"python": "3.', b'"python": "2.')
    Path("tuned.zip").write_bytes(serialize_members(members))
    report = sb.verify("tuned.zip", **QUIET)
    assert (bool(report), list(report.outcomes.values())) == (True, ["same"])
    assert "only reruns link" in str(report)


@pytest.mark.parametrize("edit_provenance", [replace_record, change_processor])
def test_edited_score_fails(edit_provenance, cli):
    edit_package("suite.zip", lambda cells: [edit_provenance(scale_final_values(cells[0], ["duality_gap"], 0.999))])
    result = cli("verify suite.zip --jobs 1")
    assert result.exit_code == 1
    assert "duality_gap is" in result.stdout


def test_edit_without_new_checksum_fails():
    members = read_members(Path("suite.zip"))
    first, second = (name for name in members if name.endswith(".parquet"))
    Path("suite.zip").write_bytes(serialize_members(members | {first: members[second]}))
    assert_rejected("suite.zip", "does not match its key or its checksums")


@pytest.mark.parametrize("index", [0, 1])
def test_edited_cost_fails_even_outside_the_sample(index, monkeypatch):
    monkeypatch.setattr(random.SystemRandom, "sample", lambda self, names, count: names)
    columns = ["bytes_up", "bytes_down", "bytes_sent"]
    edit_package("suite.zip", lambda cells: [cells[1 - index], scale_final_values(cells[index], columns, 0.5)])
    assert_rejected("suite.zip", "the column bytes_sent differs", sample=1)


@pytest.mark.parametrize(
    ("edit_trials", "message"),
    [
        (lambda trials: [trial.model_copy(update={"mean": trial.mean / 2}) for trial in trials], "tuning trial 0"),
        (lambda trials: trials + trials[:1], "of 9; the rerun chooses"),
        (lambda trials: trials + trials[:2], "does not have 8 trials"),
        (lambda trials: [trial.model_copy(update={"options": {"lr": 0.01}}) for trial in trials], "option lr="),
    ],
)
def test_edited_tuning_fails(edit_trials, message):
    def edit_cells(cells):
        tuning = cells[0].record.tuning
        return [replace_record(cells[0], tuning=tuning.model_copy(update={"trials": edit_trials(tuning.trials)}))]

    edit_package("tuned.zip", edit_cells)
    assert_rejected("tuned.zip", message)


def test_swapped_code_fails():
    def edit_sources(sources):
        return sources | {"mine.py": sources["mine.py"].replace(b"gradient(half)", b"gradient(0.5 * half)")}

    edit_package("suite.zip", edit_sources=edit_sources)
    assert_rejected("suite.zip", "computed with other code")
    members = read_members(Path("suite.zip"))
    manifest = json.loads(members["submission.json"]) | {"dependencies": {}}
    Path("suite.zip").write_bytes(serialize_members(members | {"submission.json": json.dumps(manifest).encode()}))
    assert_rejected("suite.zip", "the rerun gives")


def test_omitted_cell_fails():
    edit_package("suite.zip", lambda cells: cells[:1])
    assert_rejected("suite.zip", "this cell of the suite is missing", suite="suite.toml")
    assert_rejected("suite.zip", "is not a cell of the suite", suite="gate")


def test_sample_does_not_depend_on_package_or_global_seed(monkeypatch):
    monkeypatch.setattr(verify_module, "rerun_cell", lambda *_: RerunResult("same"))
    sampled = set()
    for _ in range(30):
        random.seed(0)
        sampled.update(sb.verify("suite.zip", sample=1, **QUIET).outcomes)
        if len(sampled) == 2:
            break
    assert len(sampled) == 2


def test_rounding_on_a_sensitive_task_is_consistent(run, write):
    write("adam.py", ADAM_PLUGIN)
    request = {"plugins": "adam.py", "steps": 3000, "local_steps": 10, "seeds": 6, "tasks": "bilinear[n=3]", "jobs": 1}
    run(algorithms="my-adam", out="adam", **request)
    # The curves of a learning rate that differs by rounding stand for those of another processor.
    (rounded,) = run(algorithms="my-adam[lr=0.30000000000000004]", out="rounded", **request).cells
    package = sb.pack("adam", "adam.py")
    edit_package(package, lambda cells: [change_processor(cells[0]._replace(curves=rounded.curves))])
    report = sb.verify(package, **QUIET)
    assert (bool(report), list(report.outcomes.values())) == (True, ["consistent"]), report
    edit_package(package, lambda cells: [scale_final_values(cells[0], ["duality_gap"], 0.1)])
    assert not sb.verify(package, **QUIET)


@pytest.mark.parametrize(
    "name",
    [
        "../x.py",
        "plugin/../../x.py",
        "plugin/a\\..\\x.py",
        "plugin/MINE.py",
        "plugin/nul.py",
        "results/published/a.parquet",
    ],
)
def test_unexpected_member_is_rejected(name):
    with zipfile.ZipFile("suite.zip", "a") as archive:
        archive.writestr(name, "")
    with pytest.raises(sb.InputError, match="not allowed in a package"):
        sb.verify("suite.zip")


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 10**5), ("MAX_MEMBER_COUNT", 3), ("MAX_CURVE_VALUES", 9)])
def test_oversized_package_is_rejected(limit, value, monkeypatch):
    monkeypatch.setattr(submission_archive, limit, value)
    if limit == "MAX_BYTES":
        with zipfile.ZipFile("suite.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("plugin/large.py", " " * value)
    with pytest.raises(sb.InputError, match="limit"):
        sb.verify("suite.zip")


@pytest.mark.parametrize("arguments", ["missing.zip", "mine.py", "suite.zip --sample 0", "suite.zip --suite unknown"])
def test_invalid_input_exits_with_status_2(arguments, cli):
    assert cli(f"verify {arguments}").exit_code == 2


def test_pack_rejects_missing_cells_and_edited_code():
    with pytest.raises(sb.InputError, match="cell of the suite is missing"):
        sb.pack("out", "mine.py", suite="gate")
    Path("method_helpers/constants.py").write_text("RATE = 0.06\n")
    with pytest.raises(sb.InputError, match="other code"):
        sb.pack("out", "mine.py")


@pytest.mark.parametrize(("text", "message"), [("hunter2hunter2", "variable MY_TOKEN"), ("{}/notes", "local path")])
def test_pack_rejects_private_text(text, message, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    Path("mine.py").write_text(f"{Path('mine.py').read_text()}# {text.format(Path.cwd())}\n")
    with pytest.raises(sb.InputError, match=message) as error:
        sb.pack("out", "mine.py")
    assert "hunter2" not in str(error.value)
    assert not Path("submission.zip").exists()


def test_pack_rejects_runtime_inputs(run):
    source = (
        Path("mine.py").read_text().replace('return {"z": game.start}', 'os.getenv("RATE"); return {"z": game.start}')
    )
    Path("mine.py").write_text(f"import os\n{source}")
    run(algorithms="my-extragradient", plugins="mine.py", out="inputs")
    with pytest.raises(sb.InputError, match="read environment:RATE at run time"):
        sb.pack("inputs", "mine.py")
