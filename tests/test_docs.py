"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


def with_marks(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] * ("from_pretrained" in examples(page)))


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if examples(page)])
def test_examples_run(page):
    # As torchrun would set them for one rank.
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    assert run_python(examples(page) + "print('done')", **rank).stdout.endswith("done\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_operators_schema_is_in_the_manual():
    manual = re.sub(r"\s+", " ", (ROOT / "docs" / "operators.md").read_text(encoding="utf-8"))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("bnb::"):
            schema = getattr(torch.ops.bnb, name.removeprefix("bnb::")).default._schema
            assert str(schema).removeprefix("bnb::").replace("_transposed", "") in manual
