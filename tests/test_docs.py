"""Every ```python block of the manual runs: a page's blocks in order, in one namespace, in an empty folder."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from tests.support.scripts import ROOT, run_program

BLOCK = re.compile(r"^( *)```python[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if BLOCK.search(page.read_text())]


def run_page(page):
    def program():
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        text = Path(page).read_text()
        for block in BLOCK.finditer(text):
            lines_before = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback gives the page's line
            exec(compile(lines_before + textwrap.dedent(block[2]), page, "exec"), vars(main))

    (result,) = run_program(program)
    return result


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_page(str(page))
    assert result.status == 0, result.err


def test_a_failing_block_fails_its_page_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```py\nx = 2\n```\n- A list\n  ```python\n  assert x == 2\n  ```\n")
    result = run_page(str(page))
    assert result.status == 1 and 'page.md", line 9' in result.err
