"""The README's first snippet runs, and the links in the docs lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_first_snippet_runs(torch):
    code, names = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {}
    exec(code, names)
    assert names["batch"].obs.shape == torch.Size([256, 4])
    assert names["buffer"].stats()["max_priority"] == pytest.approx(1 + 0.99 + 0.99**2)


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([^):#]+)[#)]", page.read_text())
    ]
    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []
