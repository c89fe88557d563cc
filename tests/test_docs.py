"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bench/*.md"))]


def examples(page):
    """A block that does not import dragonrt continues the one before it."""
    code = ""
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        code = block if re.search(r"^(import|from) dragonrt", block, re.MULTILINE) else code + block
        yield pytest.param(code, marks=[pytest.mark.gpu] if "cupy" in code else [], id=page.stem)


@pytest.mark.parametrize("code", [example for page in PAGES for example in examples(page)])
def test_example_runs(code, request):
    if "dragonrt.compile(" in code:
        request.getfixturevalue("needs_nvrtc")
    for optional in re.findall(r"^import (torch|transformers)$", code, re.MULTILINE):
        pytest.importorskip(optional)
    exec(code, {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path, name) for path, name in targets if name and name not in anchors(path)] == []
