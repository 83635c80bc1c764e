"""The benchmarks of the engine in process: one large batch, or a small one many times."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import trange

from tokenmill.bench.workload.samples import Sample
from tokenmill.exceptions import TokenmillError
from tokenmill.outputs import RequestOutput
from tokenmill.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tokenmill.api.llm import LLM

_LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 99)


class OfflineBatch:
    """Samples to be generated in full, at temperature 1, as vLLM's benchmarks do."""

    def __init__(self, llm: "LLM", samples: Sequence[Sample], n: int, detokenize: bool) -> None:
        longest = max(sample.prompt_len + sample.output_len for sample in samples)
        if longest > llm.model_config.max_model_len:
            raise TokenmillError(
                f"a prompt and its output need {longest} tokens, "
                f"but the context has {llm.model_config.max_model_len}"
            )
        self._llm = llm
        self._prompts = [sample.prompt for sample in samples]
        self._params = [
            SamplingParams(
                n=n, max_tokens=sample.output_len, ignore_eos=True, detokenize=detokenize
            )
            for sample in samples
        ]

    def run(self, show_progress: bool = False) -> tuple[float, list[RequestOutput]]:
        """The seconds it took, and the outputs."""
        started_at = time.perf_counter()
        outputs = self._llm.generate(self._prompts, self._params, use_tqdm=show_progress)
        return time.perf_counter() - started_at, outputs


def measure_throughput(batch: OfflineBatch, show_progress: bool) -> dict[str, Any]:
    elapsed, outputs = batch.run(show_progress)
    input_tokens, output_tokens = _count_tokens(outputs)
    return {
        "elapsed_time": elapsed,
        "num_requests": len(outputs),
        "total_num_tokens": input_tokens + output_tokens,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "requests_per_second": len(outputs) / elapsed,
        "tokens_per_second": (input_tokens + output_tokens) / elapsed,
        "output_throughput": output_tokens / elapsed,
    }


def measure_latency(
    batch: OfflineBatch, num_warmups: int, num_iterations: int, show_progress: bool
) -> dict[str, Any]:
    """After Ctrl-C, the figures cover the iterations that had ended."""
    for _ in trange(num_warmups, desc="Warming up", disable=not (show_progress and num_warmups)):
        batch.run()
    latencies = []
    with suppress(KeyboardInterrupt):
        for _ in trange(num_iterations, desc="Iterations", disable=not show_progress):
            elapsed, outputs = batch.run()
            latencies.append(elapsed)
    if not latencies:
        raise KeyboardInterrupt
    input_tokens, output_tokens = _count_tokens(outputs)
    return {
        "num_requests": len(outputs),  # This and the two totals are of one iteration.
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "avg_latency": float(np.mean(latencies)),
        "std_latency": float(np.std(latencies)),
        "latencies": latencies,
        "percentiles": {str(p): float(np.percentile(latencies, p)) for p in _LATENCY_PERCENTILES},
        "unfinished": num_iterations - len(latencies),
    }


def _count_tokens(outputs: list[RequestOutput]) -> tuple[int, int]:
    return (
        sum(len(output.prompt_token_ids) for output in outputs),
        sum(len(choice.token_ids) for output in outputs for choice in output.outputs),
    )
