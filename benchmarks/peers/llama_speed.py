"""The workloads on llama.cpp's library, scheduled as well as its batch API allows.

There is no HTTP and no detokenising, a shared prefix or forked prompt is computed once, and all
sequences decode in one batch. That is llama.cpp's best case, and more than its own server does.
"""

import argparse
import os
from functools import cache
from typing import Any

import llama_cpp as ll
import numpy as np

from benchmarks.peers.gguf_files import gguf_file
from benchmarks.workloads import LONG, Workload, answer_requests, context_size

BATCH = 2048
Row = tuple[int, int, int, bool]  # Token, position, sequence, and whether its logits are wanted.


class Llama:
    def __init__(self, model: str, form: str, threads: int) -> None:
        ll.llama_backend_init()
        path = bytes(gguf_file(model, form))
        self.model = ll.llama_model_load_from_file(path, ll.llama_model_default_params())
        self.vocab_size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self.model))
        self.batch = ll.llama_batch_init(BATCH, 0, 1)
        self.threads = threads
        self.context = cache(self._new_context)
        self.long_prompt: list[int] = []  # Still in the cache of its context.

    def _new_context(self, cells: int, sequences: int, unified: bool, flash: bool) -> Any:
        params = ll.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_seq_max = cells, BATCH, sequences
        params.n_threads = params.n_threads_batch = self.threads
        params.kv_unified = unified
        params.flash_attn_type = (
            ll.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else ll.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        return ll.llama_init_from_model(self.model, params)

    def decode(self, context: Any, rows: list[Row]) -> list[int]:
        """Returns where the wanted rows are in the last batch."""
        batch = self.batch
        for first in range(0, len(rows), BATCH):
            piece = rows[first : first + BATCH]
            for i, (token, position, sequence, wanted) in enumerate(piece):
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.n_tokens = len(piece)
            if ll.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
        return [i for i, row in enumerate(piece) if row[3]]

    def logits(self, context: Any, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(ll.llama_get_logits_ith(context, row), (self.vocab_size,))

    def context_for(self, length: int, w: Workload, flash: bool) -> Any:
        if length >= min(LONG.values()):
            return self.context(context_size(length), 1, False, flash)
        # A unified cache shares cells; a split one attends over less when nothing is shared.
        if w.shared or w.n > 1:
            return self.context(2048, 16, True, flash)
        return (
            self.context(16 * 256, 16, False, flash)
            if w.concurrency > 1
            else self.context(1280, 1, False, flash)
        )

    def complete(self, prompts: list[list[int]], w: Workload, flash: bool) -> None:
        length, count = len(prompts[0]), len(prompts) * w.n
        context = self.context_for(length, w, flash)
        memory = ll.llama_get_memory(context)
        sampler = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
        ll.llama_sampler_chain_add(sampler, ll.llama_sampler_init_temp(w.temperature))
        ll.llama_sampler_chain_add(sampler, ll.llama_sampler_init_top_p(w.top_p, 1))
        ll.llama_sampler_chain_add(sampler, ll.llama_sampler_init_dist(1))

        def pick(row: int) -> int:
            if w.temperature:
                return ll.llama_sampler_sample(sampler, context, row)
            return int(self.logits(context, row).argmax())

        def fork() -> None:
            for sequence in range(1, count):
                ll.llama_memory_seq_cp(memory, 0, sequence, -1, -1)

        known = w.shared
        if prompts[0][:-1] == self.long_prompt:
            known = length - 1
        else:
            ll.llama_memory_clear(memory, False)
        self.long_prompt = prompts[0]
        if w.shared:
            self.decode(context, [(t, at, 0, False) for at, t in enumerate(prompts[0][:known])])
            fork()
        rows = [
            (p[at], at, s, at == length - 1)
            for s, p in enumerate(prompts)
            for at in range(known, length)
        ]
        tokens = [pick(row) for row in self.decode(context, rows) for _ in range(w.n)]
        if w.n > 1:
            fork()
        for step in range(w.output - 1):
            rows = [(token, length + step, s, True) for s, token in enumerate(tokens)]
            tokens = [pick(row) for row in self.decode(context, rows)]
        ll.llama_sampler_free(sampler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("form")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--flash-attention", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--longest", type=int, default=2000, help="of the prompts to come")
    args = parser.parse_args()
    llama = Llama(args.model, args.form, args.threads)
    # Making a context takes time, which must not count.
    for length in 2000, args.longest:
        llama.context_for(length, Workload(1, 1), args.flash_attention)
    for w in Workload(1, 1, n=2), Workload(1, 1, 2):
        llama.context_for(1, w, args.flash_attention)
    answer_requests(lambda prompts, w: llama.complete(prompts, w, args.flash_attention))


if __name__ == "__main__":
    main()
