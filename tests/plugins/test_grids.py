import pytest

import saddlebench as sb
from saddlebench.algorithms.local_sgda import LocalSGDA
from saddlebench.plugins.grids import expand_grids
from saddlebench.plugins.registry import ALGORITHMS, TASKS
from saddlebench.schema.labels import matches_plugin_spec, parse_grid


def list_labels(registry, text):
    return [plugin.spec.label for plugin in expand_grids(registry, [text])]


def test_grid_is_the_product_of_its_options():
    assert list_labels(TASKS, f"bilinear[n=[2,3],sigma=1,noise={['additive', 'finite-sum']}]") == [
        "bilinear[n=2,sigma=1]",
        "bilinear[n=2,sigma=1,noise=finite-sum]",
        "bilinear[n=3,sigma=1]",
        "bilinear[n=3,sigma=1,noise=finite-sum]",
    ]


def test_grid_may_hold_none_and_quoted_commas():
    assert list_labels(TASKS, "bilinear[tail_index=[None,1.5]]") == ["bilinear", "bilinear[tail_index=1.5]"]
    assert parse_grid("delimiter", "[',', ';']") == [",", ";"]


def test_list_for_a_tuple_option_is_one_value_unless_nested():
    @sb.register_algorithm("pair")
    class PairAlgorithm(LocalSGDA):
        betas: tuple[float, float] = (0.0, 0.0)

    assert list_labels(ALGORITHMS, "pair[betas=[1,2]]") == ["pair[betas=(1.0, 2.0)]"]
    assert list_labels(ALGORITHMS, "pair[betas=[(1,2),[3,4]]]") == ["pair[betas=(1.0, 2.0)]", "pair[betas=(3.0, 4.0)]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bilinear[n=[]]", "a grid should list values"),
        ("bilinear[n=[1,,2]]", "a grid should list values"),
        ("bilinear[n=[1,x]]", "n="),
        ("bilinear[m=[1,2]]", "option"),
        (f"bilinear[n={list(range(1, 701))},sigma={list(range(500))}]", "350,000 points"),
    ],
    ids=["empty", "missing", "invalid", "unknown", "large"],
)
def test_invalid_grid_is_rejected(text, message):
    with pytest.raises(sb.InputError, match=message):
        expand_grids(TASKS, [text])


def test_grid_selects_its_points():
    specs = [plugin.spec for plugin in expand_grids(TASKS, ["bilinear[n=[2,3,10]]"])]
    assert [matches_plugin_spec("bilinear[n=[2,10]]", spec) for spec in specs] == [True, False, True]


def test_suite_grid_gives_a_leaderboard_column_for_each_option(write, cli):
    write(
        "suite.toml",
        """
        algorithms = ["local-sgda[lr=[0.01,0.1]]"]
        tasks = ["bilinear[n=2,heterogeneity=[0,0.5]]"]
    """,
    )
    cli("run suite.toml --seeds 2 --rounds 2 --calls 2 --no-mlflow --no-controls --engine eager --out out")
    rows = sb.load("out").leaderboard()
    assert set(zip(rows.lr, rows.heterogeneity, strict=True)) == {(0.01, 0), (0.01, 0.5), (0.1, 0), (0.1, 0.5)}
    assert list(rows.algorithm_label) == [f"local-sgda[lr={lr}]" for lr in rows.lr]
