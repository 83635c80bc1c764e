"""Any release of tokenmill, driven by lines of JSON: a method's name and its arguments."""

import json
import os
import sys
from typing import Any

from benchmarks import workloads
from tokenmill import LLM, SamplingParams, __version__, _native
from tokenmill.exceptions import ModelLoadError


class Worker:
    def version(self) -> str:
        return __version__

    def targets(self) -> list[str]:
        return _native.targets()

    def load(self, model: str, target: str, options: dict[str, Any]) -> bool:
        os.environ["TOKENMILL_KERNELS"] = target
        self.llm = None  # Frees the last one first.
        try:
            self.llm = LLM(model, **options)
        except ModelLoadError:
            return False
        return True

    def answers(self) -> str:
        """A greedy request and a sampled one, in one batch. Python prints floats exactly."""
        prompts = [{"prompt_token_ids": [7 * i % 200 for i in range(count)]} for count in (50, 9)]
        if "generate" not in self.llm.supported_tasks:
            outputs = self.llm.encode(prompts, use_tqdm=False)
            return repr([output.outputs.data.tolist() for output in outputs])
        common = {"max_tokens": 12, "ignore_eos": True, "logprobs": 5, "prompt_logprobs": 2}
        rules = {"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.2}
        outputs = self.llm.generate(
            prompts,
            [
                SamplingParams(temperature=0, **common),
                SamplingParams(n=2, seed=5, **rules, **common),
            ],
            use_tqdm=False,
        )

        def plain(positions: Any) -> list[object]:
            return [[(k, v.logprob, v.rank) for k, v in (top or {}).items()] for top in positions]

        choices = [choice for output in outputs for choice in output.outputs]
        scored = [plain(output.prompt_logprobs) for output in outputs]
        return repr((scored, [(list(c.token_ids), plain(c.logprobs)) for c in choices]))

    def measure(self, name: str) -> float:
        def complete(prompts: list[list[int]], w: workloads.Workload) -> None:
            params = SamplingParams(
                n=w.n,
                max_tokens=w.output,
                ignore_eos=True,
                temperature=w.temperature,
                top_p=w.top_p,
            )
            self.llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

        workloads.warm_up(complete)
        return workloads.measure(name, complete)[name]


if __name__ == "__main__":
    worker = Worker()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), flush=True)
