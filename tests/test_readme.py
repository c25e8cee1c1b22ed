"""The README's first example, and the links of every page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import explorer
from tests.helpers import needs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("tests/data/*/README.md"))]


@pytest.mark.slow
def test_the_first_example_runs_as_pasted(tmp_path, monkeypatch):
    try:
        transformers.utils.cached_file("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError:
        needs(False, "the Hugging Face Hub")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    plan = explorer.load(tmp_path / "plan.json")
    assert plan.cluster.n_gpus == 8 and plan.graph.n_parameters == pytest.approx(135e6, rel=0.01)
    assert 0 < plan.peak_memory <= plan.memory_budget == 20 * 2**30
    assert str(plan) in done.stdout
    assert "of a budget of 20.0 GiB" in (tmp_path / "report.html").read_text("utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", prose(ROOT / "README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
