"""What LoRA adapters of rank 16 on every projection cost, in alternating rounds on one engine.

python -m benchmarks.adapters [--quantization int8]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.workloads import Workload, random_tokens
from tests.support.real_models import SMOLLM2_360M
from tests.support.tiny_model import write_adapter
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.source import ModelSource
from tokenmill.lora.request import LoRARequest

# The workload, and how many adapters its requests take in turn.
CASES = {
    "solo": (Workload(prompt=16, output=32), 1),
    "prefill": (Workload(prompt=768, output=1), 1),
    "batch": (Workload(prompt=16, output=16, concurrency=16), 1),
    "batch, four adapters": (Workload(prompt=16, output=16, concurrency=16), 4),
}


def seconds(llm: LLM, w: Workload, loras: list[LoRARequest | None]) -> float:
    prompts = [{"prompt_token_ids": random_tokens(w.prompt)} for _ in range(w.concurrency)]
    each = [loras[index % len(loras)] for index in range(w.concurrency)]
    params = SamplingParams(temperature=0, max_tokens=w.output, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params, lora_request=each, use_tqdm=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    llm = LLM(SMOLLM2_360M, enable_lora=True, speculation=False, quantization=args.quantization)
    config, loras = ModelSource(SMOLLM2_360M).config(), []
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(4):
            path = write_adapter(Path(folder, str(seed)), seed, 16, config, lora_alpha=1)
            loras.append(LoRARequest(path.name, seed + 1, str(path)))
            llm.llm_engine.add_lora(loras[-1])
    for name, (w, count) in CASES.items():
        ratios = [
            seconds(llm, w, loras[:count]) / seconds(llm, w, [None]) for _ in range(args.rounds)
        ]
        print(f"{name}: {median(ratios) - 1:+.1%} time")


if __name__ == "__main__":
    main()
