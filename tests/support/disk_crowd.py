"""Seeded crowds on the real kernels and a real disk, each answer beside the one given alone."""

import contextlib
import functools
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tokenmill import EngineArgs, LLMEngine, SamplingParams
from tokenmill.engine.step import pool_width
from tokenmill.loading import load_model
from tokenmill.sampling_params import RequestOutputKind

_CONTEXT = 96
_LIVES, _REQUESTS_PER_LIFE = 4, 16


def run_crowd(model, seed):
    """Counts the answers that were `right` and `wrong`, and what befell them."""
    rng, counts = random.Random(seed), Counter()
    args = EngineArgs(
        str(model),
        skip_tokenizer_init=True,
        max_model_len=_CONTEXT,
        scheduling_policy="priority",
        threads=1,
    )
    stems = [rng.choices(range(3, 200), k=rng.randint(17, 72)) for _ in range(5)]
    with _engine(replace(args, enable_prefix_caching=False)) as (oracle, runner):
        groups = runner.cache_groups
        least = sum(g.most_blocks(_CONTEXT, runner.block_size, runner.max_rows) for g in groups)

        @functools.cache
        def alone(prompt, max_tokens, seed):
            _add(oracle, "alone", list(prompt), max_tokens, seed)
            while not (outputs := oracle.step()):
                pass
            return _bits(outputs[0].outputs[0])

        with tempfile.TemporaryDirectory() as folder:
            for _ in range(_LIVES):
                num_blocks = -(-least // pool_width(groups)) + rng.choice(
                    [0, 1, 3, least // 2, 2 * least]
                )
                crowded = replace(args, kv_cache_dir=folder, num_gpu_blocks_override=num_blocks)
                with _engine(crowded) as (engine, _):
                    for prompt, max_tokens, first_seed, output in _live(engine, rng, stems):
                        for choice in output.outputs:
                            expected = alone(tuple(prompt), max_tokens, first_seed + choice.index)
                            counts["right" if _bits(choice) == expected else "wrong"] += 1
                        counts["cached tokens"] += output.num_cached_tokens
                    counters = engine.stats().counters
                    counts.update(
                        restarts=1, preemptions=counters.preemptions, forks=counters.forks
                    )
                for path in sorted(Path(folder).glob("*/*")):
                    if rng.random() < 0.05:
                        path.write_bytes(path.read_bytes()[:-1])
                        counts["files cut short"] += 1
    return counts


@contextlib.contextmanager
def _engine(args):
    with contextlib.closing(load_model(args)) as model:
        yield LLMEngine(args, model), model.runner


def _live(engine, rng, stems):
    asked = []
    while len(asked) < _REQUESTS_PER_LIFE or engine.has_unfinished_requests():
        while len(asked) < _REQUESTS_PER_LIFE and rng.random() < 0.5:
            prompt = rng.choice(stems) + [3] * rng.choice([0, 1, 17])
            asked.append((prompt, rng.choice([1, 3, 6]), rng.randrange(2)))
            options = {"n": rng.choice([1, 1, 2, 5]), "priority": rng.choice([0, 0, -1])}
            _add(engine, str(len(asked) - 1), *asked[-1], **options, salt=rng.choice("aaab"))
        for output in engine.step():
            yield *asked[int(output.request_id)], output


def _add(engine, label, prompt, max_tokens, seed, n=1, priority=0, salt="a"):
    params = SamplingParams(
        n=n,
        max_tokens=max_tokens,
        seed=seed,
        logprobs=0,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    request = {"prompt_token_ids": prompt, "cache_salt": salt}
    engine.add_request(label, request, params, priority=priority)


def _bits(choice):
    return [
        (token, scores[token].logprob)
        for token, scores in zip(choice.token_ids, choice.logprobs, strict=True)
    ]
