"""Gemma 4's assistants on random weights, against transformers."""

import functools
import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.kernels.programs import load
from tests.models.cases import CASES
from tests.models.conftest import randomise, save_random_model
from tests.support.tiny_gemma import write_as_gguf
from tokenmill.checkpoint.source import ModelSource
from tokenmill.engine.step import NOT_FINITE, Chunk, Draw, Sampling, Step
from tokenmill.models.assistant import Assistant
from tokenmill.runner.head import DRAFTING

VOCABULARY = 216  # Groups of 18 tokens start and end inside the strips of a packed matrix.
LENGTHS = 1, 7, 18, 19, 20, 70  # The window is 19.
GUESSES = 3
TOLERANCE = 0.005  # The cache has 16 bits, and logits spread by about 1.
KINDS = {
    "shared-layers": ("gemma4", False),
    "centroids": ("gemma4", True),
    "unified": ("gemma4-unified", False),
}


class Pair(NamedTuple):
    target: object
    assistant: object
    text_config: dict
    guesses: dict  # By length: the tokens that it read, and the logits that it gave.


def save_pair(folder, kind):
    import torch
    import transformers

    case, centroids = KINDS[kind]
    (folder / "target").mkdir()
    settings = CASES[case] | {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
    target = save_random_model(folder / "target", settings, "float32")
    text = settings | {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    config = transformers.AutoConfig.for_model(
        settings["model_type"].replace("_text", "_assistant"),
        text_config=dict(text),
        backbone_hidden_size=settings["hidden_size"],
        use_ordered_embeddings=centroids,
        num_centroids=12,
        centroid_intermediate_top_k=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomise(model, config.model_type)
    if centroids:
        model.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    model.eval().save_pretrained(folder / "assistant")
    large = transformers.AutoModelForCausalLM.from_pretrained(target.folder)
    with torch.no_grad():
        guesses = {n: _guesses(large, model, target.tokens[:n]) for n in LENGTHS}
    return Pair(target, folder / "assistant", text, guesses)


def _guesses(large, assistant, tokens):
    import torch

    out = large.model(torch.tensor([tokens]), use_cache=False, return_shared_kv_states=True)
    shared, state = dict(out.shared_kv_states), out.last_hidden_state[:, -1:]
    seen = large.config.sliding_window - 1  # As from the position of the token that is read.
    shared["sliding_attention"] = [each[:, :, -seen:] for each in shared["sliding_attention"]]
    read, logits = [5], []
    for _ in range(GUESSES):
        embedded = large.get_input_embeddings()(torch.tensor([read[-1:]]))
        out = assistant(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[len(tokens)]]),
            shared_kv_states=shared,
        )
        state = out.last_hidden_state
        logits.append(out.logits[0, 0].numpy())
        read.append(int(logits[-1].argmax()))
    return read[:-1], np.array(logits)


def check_logits(pair, path, centroids):
    """Returns the largest difference."""
    program = pair.target.program()
    head = Assistant.of(ModelSource(path)).record(program)
    runner = load(replace(program, draft_head=replace(head, quantization=None)))
    tables, errors = runner.tables_for(range(-(-max(LENGTHS) // runner.block_size))), []
    for length, (read, expected) in pair.guesses.items():
        draws, state = [Draw(length - 1, Sampling())], bytearray(runner.head.hidden_bytes)
        tokens = pair.target.tokens[:length]
        runner.run(Step([Chunk(tokens, length, 0, length, tables, draws, kept=state)]))
        for token, theirs in zip(read, expected, strict=True):
            chunk = Chunk([token] * length, length, length - 1, length, tables, draws, rope_shift=1)
            chunk.hidden, chunk.kept = bytes(state), state
            ours = np.empty(VOCABULARY, np.float32)
            runner.model.compute_logits(Step([chunk]), ours[None], DRAFTING)
            # transformers gives the tokens that it leaves out one value, below all others.
            scored = theirs > theirs.min() if centroids else np.full(VOCABULARY, True)
            np.testing.assert_array_equal(np.isfinite(ours), scored)
            errors.append(np.abs(ours - theirs)[scored].max())
    assert max(errors) < TOLERANCE
    return max(errors)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return functools.cache(lambda kind: save_pair(tmp_path_factory.mktemp("pair"), kind))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_equal_those_of_transformers(pairs, kind):
    pair = pairs(kind)
    check_logits(pair, pair.assistant, centroids=KINDS[kind][1])


def test_centroids_in_eight_bits_give_each_row_of_a_batch_its_own_logits(pairs):
    pair = pairs("centroids")
    program = pair.target.program()
    head = Assistant.of(ModelSource(pair.assistant)).record(program)
    runner = load(replace(program, draft_head=head), VOCABULARY - 5)
    runner.logits(pair.target.tokens[:8])
    states = np.random.default_rng(0).standard_normal((5, 128), np.float32)
    states[2] = np.nan
    tables, draws = runner.tables_for([0]), [Draw(7, Sampling())]
    chunks = [Chunk([9] * 8, 8, 7, 8, tables, draws, hidden=each.tobytes()) for each in states]
    together, alone = np.empty((2, len(chunks), runner.vocab_size), np.float32)
    runner.model.compute_logits(Step(chunks), together, DRAFTING)
    for index, chunk in enumerate(chunks):
        runner.model.compute_logits(Step([chunk]), alone[index : index + 1], DRAFTING)
    np.testing.assert_array_equal(together, alone)
    expected = [NOT_FINITE if index == 2 else row.argmax() for index, row in enumerate(alone)]
    assert [drawn.token for drawn in runner.draft(Step(chunks))] == expected


def test_a_config_in_its_published_form(pairs, tmp_path):
    pair = pairs("unified")
    config = json.loads((pair.assistant / "config.json").read_text())
    config["text_config"] = pair.text_config
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(pair.assistant / "model.safetensors")
    check_logits(pair, tmp_path, centroids=False)


@pytest.mark.parametrize(
    ("kind", "form"), [*((kind, "gemma4-assistant") for kind in KINDS), ("centroids", "gemma4_mtp")]
)
def test_a_gguf_file(pairs, tmp_path, kind, form):
    pair = pairs(kind)
    tensors = load_file(pair.assistant / "model.safetensors")
    config = pair.text_config | {"backbone_hidden_size": 128, "centroid_intermediate_top_k": 4}
    file = write_as_gguf(tmp_path / "a.gguf", form, config, tensors, "F32")
    check_logits(pair, file, centroids=KINDS[kind][1])
