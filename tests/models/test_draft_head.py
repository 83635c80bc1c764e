"""Qwen's MTP layer against a reference that is put together from transformers' own classes."""

import contextlib
import copy
import dataclasses
import shutil

import numpy as np
import pytest

from tests.models.cases import CASES, LENGTH
from tests.models.conftest import randomise
from tests.support.safetensors_file import safetensors_bytes
from tests.support.tiny_head import (
    FULL,
    HEAD_CONFIG,
    gguf_tensors,
    random_tensors,
    write_head_gguf,
)
from tests.support.tiny_model import write_llama
from tokenmill import EngineArgs
from tokenmill.engine.step import Chunk, Draw, Sampling, Step
from tokenmill.loading.fit import RunnerOptions
from tokenmill.loading.load import load_runner
from tokenmill.loading.plan import plan
from tokenmill.runner.head import DRAFTING

NUM_GUESSES = 3
START = LENGTH - NUM_GUESSES  # The first position that the head takes.
MIXTURE = HEAD_CONFIG | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}


def open_runner(path, quantization=None):
    planned = plan(EngineArgs(str(path), skip_tokenizer_init=True))
    head = dataclasses.replace(planned.program.draft_head, quantization=quantization)
    options = RunnerOptions(max_model_len=LENGTH, threads=1, dtype="float32", num_blocks=64)
    program = dataclasses.replace(planned.program, draft_head=head)
    return contextlib.closing(load_runner(program, planned.model.vocab_size, options))


def head_logits(runner, tokens, vocabulary=(), num_skimmed=0):
    """After a prompt in two chunks, each guess starts from the state that the last one left."""
    tables, kept = runner.tables_for(range(8)), bytearray(runner.head.hidden_bytes)
    first = num_skimmed or 37
    runner.run(Step([Chunk(tokens, START, 0, first, tables, skims=bool(num_skimmed))]))
    draws = [Draw(START - 1, Sampling())]
    runner.run(Step([Chunk(tokens, START, first, START, tables, draws, kept=kept)]))
    out = np.empty((NUM_GUESSES, 1, runner.vocab_size), np.float32)
    for position, row in enumerate(out, START):
        chunk = Chunk(tokens, START, position, position + 1, tables, [Draw(position, Sampling())])
        chunk.hidden, chunk.kept, chunk.vocabulary = bytes(kept), kept, vocabulary
        runner.model.compute_logits(Step([chunk]), row, DRAFTING)
    return out[:, 0]


def reference(folder, tokens, model_type):
    """A random head's tensors, and its logits. Its position p has token p + 1 and state p."""
    import torch
    import transformers

    sees = "vision_config" in (folder / "config.json").read_text()
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    text = model.model.language_model if sees else model.model
    config = copy.deepcopy(text.config)
    config.num_hidden_layers, config.layer_types = 1, [FULL]
    head, width = type(text)(config), config.hidden_size  # One decoder layer, and a norm.
    del head.embed_tokens
    head.fc = torch.nn.Linear(2 * width, width, bias=False)
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = map(copy.deepcopy, [text.norm] * 2)
    randomise(head, model_type)
    with torch.no_grad():
        ids = torch.tensor([tokens])
        states = text(ids[:, :START], use_cache=False).last_hidden_state
        for end in range(START + 1, LENGTH + 1):
            embedded = head.pre_fc_norm_embedding(text.embed_tokens(ids[:, 1:end]))
            joined = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))
            last = head(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            states = torch.cat([states, last], 1)
        logits = model.lm_head(states[0, START:]).numpy()
    return {f"mtp.{name}": each.numpy() for name, each in head.state_dict().items()}, logits


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-with-vision", "qwen3.5-moe", "qwen3-next"])
def test_the_logits_match_transformers(saved, tmp_path, case):
    from safetensors.numpy import load_file

    original = saved(case, "float32")
    tensors, expected = reference(original.folder, original.tokens, CASES[case]["model_type"])
    for shard in original.folder.glob("*.safetensors"):
        tensors |= load_file(shard)
    shutil.copy(original.folder / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes(tensors, "F32"))
    with open_runner(tmp_path) as runner:
        np.testing.assert_allclose(head_logits(runner, original.tokens), expected, atol=2e-3)
    if case == "qwen3.5":
        with open_runner(tmp_path, "int8") as runner:
            np.testing.assert_allclose(head_logits(runner, original.tokens), expected, atol=0.15)


def float32_folder(folder, config, tensors):
    return write_llama(folder, config, {name: ("F32", each) for name, each in tensors.items()})


TOKENS = np.random.default_rng(0).integers(128, size=LENGTH).tolist()


@pytest.mark.parametrize("config", [HEAD_CONFIG, MIXTURE], ids=["dense", "mixture"])
def test_a_gguf_files_last_block_is_the_same_head(tmp_path, config):
    tensors = random_tensors(config)
    path = write_head_gguf(tmp_path / "model.gguf", config, gguf_tensors(tensors, config))
    with open_runner(float32_folder(tmp_path / "folder", config, tensors)) as runner:
        expected = head_logits(runner, TOKENS)
    with open_runner(path) as runner:
        np.testing.assert_allclose(head_logits(runner, TOKENS), expected, atol=1e-3)


def test_a_narrow_vocabulary_keeps_its_logits_and_rules_out_the_rest(tmp_path):
    config = HEAD_CONFIG | {"vocab_size": 211}
    with open_runner(write_llama(tmp_path, config, random_tensors(config))) as runner:
        expected = head_logits(runner, TOKENS)
        expected[:, 32:96] = expected[:, 128:192] = -np.inf
        narrow = head_logits(runner, TOKENS, [0, 32, 96, 128, 192, 211])
        np.testing.assert_array_equal(narrow, expected)
        with pytest.raises(ValueError, match="out of range"):
            head_logits(runner, TOKENS, [0, 212])


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_that_allows_no_scored_id_leaves_no_chance(tmp_path, temperature):
    with open_runner(write_llama(tmp_path, HEAD_CONFIG, random_tensors())) as runner:
        head_logits(runner, TOKENS)
        sampling = Sampling(temperature, top_p=0.9, num_logprobs=0)
        draws = [Draw(START, sampling, mask=bytes(15) + b"\xff")]
        chunk = Chunk(TOKENS, START, START, START + 1, runner.tables_for(range(8)), draws)
        chunk.hidden, chunk.vocabulary = bytes(runner.head.hidden_bytes), [0, 32]
        (drawn,) = runner.draft(Step([chunk]))
    assert drawn.logprob == -np.inf


def test_skimming_takes_the_states_from_before_the_last_layer(tmp_path):
    """So it changes the head's logits, unless that layer adds nothing."""
    tensors = random_tensors()
    with open_runner(write_llama(tmp_path / "busy", HEAD_CONFIG, tensors)) as runner:
        assert (head_logits(runner, TOKENS) != head_logits(runner, TOKENS, num_skimmed=50)).any()
    for name in "self_attn.o_proj", "mlp.down_proj":
        tensors[f"model.layers.1.{name}.weight"] *= 0
    with open_runner(write_llama(tmp_path / "idle", HEAD_CONFIG, tensors)) as runner:
        skimmed = head_logits(runner, TOKENS, num_skimmed=50)
        np.testing.assert_array_equal(skimmed, head_logits(runner, TOKENS))
