import re
from pathlib import Path

import pytest

from tests.support.real_models import SMOLLM2_360M

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "count"), [("python-api.md", 2), ("sampling.md", 1)])
def test_the_examples_run(tiny_folder, page, count):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert len(examples) == count
    for example in examples:
        exec(example.replace(f'"{SMOLLM2_360M}"', repr(str(tiny_folder))), {})
