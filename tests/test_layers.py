"""The table in docs/architecture.md is the truth about imports."""

import ast
import re

from tests.support.scripts import ROOT


def test_imports_point_down_the_table_of_layers():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)(?:/|\.py)`", row)}
    depths |= {"__init__": 0, "__main__": 0}
    lowest, upward = max(depths.values()), []
    for file in (ROOT / "shardflow").rglob("*.py"):
        layer = file.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardflow"):
                for target in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    if depths.get(target, lowest) < depths.get(layer, lowest):
                        upward.append(f"{file.relative_to(ROOT)} imports {target}")
    assert lowest > 5 and not upward
