"""Writes the tables of docs/methods.md from the built-in methods' declarations."""

import re
from collections import defaultdict
from pathlib import Path

from saddlebench.contract.algorithm import supports_gossip, supports_partial_participation, supports_stragglers
from saddlebench.plugins.method_info import get_method_info
from saddlebench.plugins.registry import ALGORITHMS
from saddlebench.schema.guarantees import Guarantee

PAGE = Path(__file__).with_name("methods.md")
_EVIDENCE = {"authors-code": "authors' code", "third-party": "a third party", "unchecked": "nothing", "original": ""}


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(entry.replace('|', r'\|') for entry in line)} |\n" for line in lines)


def replace_generated_tables(page: Path, tables: dict[str, str]) -> str:
    """Returns the text of `page`, with `tables[NAME]` in place of the table after `<!-- generated: NAME -->`."""
    pattern = rf"(<!-- generated: ({'|'.join(tables)}) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: match[1] + tables[match[2]], page.read_text(encoding="utf-8"))


def _format_guarantee(guarantee: Guarantee) -> str:
    conditions = f" ({', '.join(guarantee.conditions)})" if guarantee.conditions else ""
    return f"{guarantee.problem_class}{conditions}"


def render_page() -> str:
    """Returns the text of docs/methods.md with current tables of the methods."""
    sources, by_guarantees, by_support = [], defaultdict(list), defaultdict(list)
    for entry in ALGORITHMS:
        info, method, name = get_method_info(entry.cls), entry.cls(), f"`{entry.name}`"
        assert info.provenance is not None
        evidence = _EVIDENCE.get(info.provenance.checked_against, info.provenance.checked_against)
        sources.append([name, entry.summary.removesuffix("."), info.provenance.citation, evidence])
        by_guarantees["; ".join(dict.fromkeys(map(_format_guarantee, info.guarantees or ()))) or "none"].append(name)
        checks = supports_partial_participation, supports_stragglers, supports_gossip
        by_support[tuple("yes" if check(method) else "no" for check in checks)].append(name)
    tables = {
        "sources": format_table(["name", "rule", "source", "checked against"], sources),
        "guarantees": format_table(
            ["methods", "problem class (conditions)"],
            [[", ".join(names), text] for text, names in sorted(by_guarantees.items())],
        ),
        "settings": format_table(
            ["methods", "partial participation", "stragglers", "gossip"],
            [[", ".join(names), *flags] for flags, names in sorted(by_support.items())],
        ),
    }
    return replace_generated_tables(PAGE, tables)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
