"""The workloads on OpenVINO GenAI's continuous batching, in process, with its default precision."""

import argparse
import os

os.environ["CI"] = "true"  # Switches OpenVINO's telemetry off.

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.workloads import Workload, answer_requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the model, as optimum-cli exported it")
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 256
    pipeline = genai.ContinuousBatchingPipeline(
        args.folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": args.threads}
    )

    def generate(prompts: list[list[int]], **settings: object) -> list[int]:
        tensors = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        configs = [genai.GenerationConfig(ignore_eos=True, **settings)] * len(prompts)
        return [
            len(ids)
            for result in pipeline.generate(tensors, configs)
            for ids in result.m_generation_ids
        ]

    def complete(prompts: list[list[int]], w: Workload) -> None:
        if w.shared:  # Requests that arrive together share nothing here, so fill the cache first.
            generate(prompts[:1], max_new_tokens=1)
        sampling = {
            "do_sample": True,
            "temperature": w.temperature,
            "top_p": w.top_p,
            "num_return_sequences": w.n,
        }
        lengths = generate(prompts, max_new_tokens=w.output, **(sampling if w.temperature else {}))
        if lengths != [w.output] * (len(prompts) * w.n):
            raise RuntimeError(f"OpenVINO generated {lengths} tokens")

    answer_requests(complete)


if __name__ == "__main__":
    main()
