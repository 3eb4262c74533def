import runpy
from typing import ClassVar

import numpy as np
import pytest
from engine_helpers import EXAMPLE_PLUGIN, get_final_rows, list_algorithm_names

import saddlebench as sb
from saddlebench.algorithms.local_sgda import LocalSGDA
from saddlebench.planning.plan import plan_cells
from saddlebench.planning.suite_files import find_suite, read_suite
from saddlebench.plugins.configuration import resolve_plugin
from saddlebench.plugins.loader import PluginLoader
from saddlebench.plugins.registry import ALGORITHMS, TASKS
from saddlebench.schema.suite_config import SuiteConfig

BUILT_IN = len(list_algorithm_names("bilinear"))


def plan_specs(suite=None, plugins=(), **given):
    with PluginLoader() as loader:
        return [cell.specification for cell in plan_cells(suite, SuiteConfig(**given), plugins, loader)]


def get_names(specifications):
    return {s.task.label for s in specifications}, {s.algorithm.name for s in specifications}


def test_default_is_seven_methods_on_game_and_both_splits():
    tasks, algorithms = get_names(plan_specs())
    assert tasks == {"bilinear", "wgan[split=homogeneous]", "wgan[split=heterogeneous]"}
    assert len(algorithms) == 7
    assert len(plan_specs()) == 21


def test_leaderboard_suite_has_every_method_and_task():
    """Planning the whole suite would download its datasets."""
    labels = [label for group in read_suite(find_suite("leaderboard")).group for label in group.tasks]
    assert {resolve_plugin(TASKS, label).spec.name for label in labels} == {entry.name for entry in TASKS}
    specifications = plan_specs("leaderboard", tasks=["bilinear", "client-dro[dataset=breast-cancer]"])
    assert {s.algorithm.name for s in specifications} == {entry.name for entry in ALGORITHMS}


def test_liao_suite_has_papers_k_values_and_both_sigmas():
    cells = {(s.algorithm.name, s.task.options["sigma"], s.setting.budget.local_steps) for s in plan_specs("liao")}
    assert {k for name, sigma, k in cells if (name, sigma) == ("local-adaseg", 0.5)} == {
        1,
        5,
        10,
        50,
        100,
        250,
        500,
    }
    assert len(cells) == 2 * (7 + 6)


def test_plugin_is_added_to_suite_unless_algorithms_are_set():
    assert "my-extragradient" in get_names(plan_specs(plugins=[EXAMPLE_PLUGIN]))[1]
    assert len(plan_specs(plugins=[EXAMPLE_PLUGIN], tasks="bilinear")) == BUILT_IN + 1
    assert len(plan_specs(plugins=[EXAMPLE_PLUGIN], algorithms="mb-ump")) == 3


def test_plugin_is_scoped_to_one_run_and_names_are_unique(write):
    copy = write("copy.py", EXAMPLE_PLUGIN.read_text())
    assert (
        len(plan_specs(plugins=[EXAMPLE_PLUGIN], tasks="bilinear"))
        == len(plan_specs(plugins=[copy], tasks="bilinear"))
        == BUILT_IN + 1
    )
    assert len(plan_specs(tasks="bilinear")) == BUILT_IN
    with pytest.raises(sb.InputError, match="'my-extragradient' is taken"):
        plan_specs(plugins=[EXAMPLE_PLUGIN, copy])


def test_command_overrides_group_which_overrides_suite(write):
    text = """\ufeff
        algorithms = "mb-ump"
        seeds = 5
        steps = 100
        local_steps = [10, 50]
        [[group]]
        tasks = ["bilinear"]
        [[group]]
        tasks = ["wgan"]
        calls = 8
        seeds = 2
    """
    suite = write("suite.toml", text.replace("\n", "\r\n"))

    def list_settings(**given):
        return [str(specification.setting) for specification in plan_specs(suite, **given)]

    wgan = "100 communication rounds, at most 8 calls per round"
    assert list_settings() == [
        "M=4, T=100 steps, K=10, 5 seeds",
        "M=4, T=100 steps, K=50, 5 seeds",
        f"M=4, {wgan}, 2 seeds",
    ]
    assert list_settings(tasks="wgan[width=8]", workers=2, seeds=1) == [f"M=2, {wgan}, 1 seed"]
    assert list_settings(tasks="bilinear", rounds=7) == [
        "M=4, 7 communication rounds, at most 100 calls per round, 5 seeds"
    ]


@pytest.mark.parametrize(("task", "expected_seeds"), [("bilinear[n=3]", {3}), ("bilinear[n=4]", {2, 3})])
def test_task_uses_the_group_that_lists_its_options(task, expected_seeds, write):
    text = "[[group]]\ntasks = ['bilinear']\nseeds = 2\n[[group]]\ntasks = ['bilinear[n=3]']\nseeds = 3"
    specifications = plan_specs(write("suite.toml", text), tasks=task, algorithms="mb-ump")
    assert {specification.setting.seeds for specification in specifications} == expected_seeds


def test_paths_in_suite_are_relative_to_it(write):
    write("study/mine.py", EXAMPLE_PLUGIN.read_text())
    np.savez("study/a, b.npz", A=[[1]], b=[1], c=[1])
    suite = write("study/suite.toml", "plugins = ['mine.py']\ntasks = ['bilinear[data=a, b.npz, sigma=0]']")
    specifications = plan_specs(suite)
    assert len(specifications) == BUILT_IN + 1
    assert specifications[0].task.options["data"].startswith("a, b.npz@")


def test_example_works_by_plugin_and_by_import_and_equals_local_segda(run):
    results = run(algorithms=["my-extragradient", "local-segda[lr=0.05]"], plugins=EXAMPLE_PLUGIN)
    mine, built_in = (rows.duality_gap.tolist() for _, rows in get_final_rows(results).groupby("algorithm"))
    assert mine == built_in
    imported = runpy.run_path(str(EXAMPLE_PLUGIN), run_name="my_extragradient")["MyExtragradient"]
    assert get_final_rows(run(algorithms=imported(lr=0.05), out="imported")).duality_gap.tolist() == built_in


def test_subclass_may_change_default_without_repeating_its_annotation():
    @sb.register_algorithm("slow")
    class LowLearningRateSGDA(LocalSGDA):
        lr = 0.001
        twin: ClassVar[LowLearningRateSGDA | None] = None  # not yet defined when the options are collected

    assert LowLearningRateSGDA().lr == plan_specs(algorithms="slow")[0].algorithm.options["lr"] == 0.001


def test_unsupported_feasible_set_is_not_applicable(run, caplog):
    @sb.register_algorithm("multiplicative")
    class MultiplicativeWeights(sb.Algorithm):
        feasible_sets = ("simplex",)

        def init(self, game):
            return game.start

        def step(self, game, z):
            z = game.prox(z, game.gradient(z), 0.1, "entropic")
            return z, z

        def sync(self, game, z):
            return game.mean(z)

    results = run(algorithms=["multiplicative", "local-sgda"], tasks=["bilinear[n=3]", "matrix-game[n=3]"])
    assert results.leaderboard().query("algorithm == 'multiplicative'").task.tolist() == ["matrix-game"]
    assert "multiplicative is not applicable to bilinear[n=3]" in caplog.text
    assert [table.not_applicable for table in sb.load("out").boards] == [("multiplicative",), ()]
    with pytest.raises(sb.InputError, match="its feasible_sets lacks 'ball'"):
        run(algorithms="multiplicative", tasks="robust-logistic")
