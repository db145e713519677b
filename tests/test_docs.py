"""The Python examples of each page run, top to bottom, as one program."""

import re
from pathlib import Path

import pytest
import torch.distributed as dist
import write_api

from tests.support.processes import run_script

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("ir/*.md")])
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def name_of(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


def prose_of(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors_of(page: Path) -> list[str]:
    """The anchors of a page's headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torchrun = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, str(value))
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    assert "assert " in code  # each page checks its own claims
    try:
        exec(compile(code, str(page), "exec"), {"__name__": "example"})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            assert anchor in anchors_of(linked)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/**/*.md") if f"({name_of(page)})" not in readme] == []


def test_the_tutorial_runs_and_its_page_quotes_it(tmp_path):
    page = (ROOT / "docs" / "guide" / "tutorial.md").read_text()
    folder = ROOT / "examples" / "tutorial"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    excerpts = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert excerpts and [excerpt for excerpt in excerpts if excerpt not in source] == []

    trained = run_script(folder / "train.py", tmp_path, [folder])
    served = run_script(folder / "serve.py", tmp_path)  # without the model's code
    assert trained == "published up to seq 6\n" and trained in page
    scores = re.fullmatch(r"seq 6: .* scores (.*), and .* scores (.*)\n", served)
    even, odd = map(float, scores.groups())
    assert even > 0.9 > 0.1 > odd


def test_the_faiss_example_keeps_its_index_exact(tmp_path):
    printed = run_script(ROOT / "examples" / "faiss_index.py", tmp_path)
    encoded = re.fullmatch(r"exact after each of 20 commits, with (.*) of 100,000 .*\n", printed)
    assert 10_000 < int(encoded[1].replace(",", "")) < 12_000


def test_the_api_reference_is_current():
    assert write_api.PAGE.read_text() == write_api.render(), "run scripts/write_api.py"


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    assert named and [name for name in named if not (ROOT / "src/rowdelta" / name).exists()] == []
