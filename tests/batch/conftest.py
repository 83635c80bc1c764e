import json

import pytest

from tokenmill.api.async_llm import AsyncLLM
from tokenmill.cli import main


class Batch:
    """`tokenmill run-batch` in this process, on a model that is already loaded."""

    def __init__(self, folder, model):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.model = model
        self.engines = []

    def write(self, *rows):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def words(self, *more):
        files = ["-i", str(self.input), "-o", str(self.output)]
        return ["run-batch", self.model.config.model, *files, "--served-model-name", "tiny", *more]

    def run(self, *more):
        return main(self.words(*more))

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def load(self, args):
        self.engines.append(AsyncLLM(args, self.model))
        return self.engines[-1]


@pytest.fixture
def batch(tmp_path, tiny_loaded, monkeypatch):
    batch = Batch(tmp_path, tiny_loaded)
    monkeypatch.setattr(AsyncLLM, "from_engine_args", batch.load)
    return batch
