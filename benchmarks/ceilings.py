"""How close solo and prefill come to the machine's bandwidth and multiply-add peak."""

from benchmarks.workloads import STANDARD
from tokenmill import _native
from tokenmill.checkpoint.source import ModelSource
from tokenmill.loading.fit import RunnerOptions, fit
from tokenmill.models import open_model
from tokenmill.models.ops import Attention, Linear, SelectRows
from tokenmill.runner.runtime import choose_target


class Ceilings:
    def __init__(self, model: str, dtype: str, quantization: str | None, threads: int) -> None:
        program = open_model(ModelSource(model)).record(2048)
        self._threads = threads
        options = RunnerOptions(max_model_len=2048, dtype=dtype, quantization=quantization)
        self._weight_bytes = fit(program, options)[0].step_bytes
        # Only the work that is done: past the last cache write, a prompt's rows are dropped.
        last = next(i for i, op in enumerate(program.ops) if isinstance(op, SelectRows))
        mean_context = (STANDARD["prefill"].prompt + 1) / 2
        self._flops_per_token = 0.0
        for op in program.ops[:last]:
            if isinstance(op, Linear):
                self._flops_per_token += sum(2 * part.inputs * part.outputs for part in op.parts)
            elif isinstance(op, Attention):
                self._flops_per_token += 4 * op.q.width * mean_context

    def measure(self, workload: str, tokens_per_second: float) -> tuple[float, float]:
        """What the workload achieved and what the machine allows now, in GB/s or GFLOP/s."""
        target = choose_target()
        if workload == "solo":
            limit = _native.measure_read_bandwidth(target, self._threads, self._weight_bytes)
            return tokens_per_second * self._weight_bytes / 1e9, limit / 1e9
        limit = _native.measure_multiply_add_peak(target, self._threads)
        return tokens_per_second * self._flops_per_token / 1e9, limit / 1e9
