import functools
import json
import random
import shutil

import numpy as np
import pytest

from tests.api.test_draft_head import drafting as drafting_head
from tests.api.test_draft_model import answers, drafting
from tests.models.cases import CASES
from tests.models.towers.helpers import (
    assert_matches,
    assert_same_bits_in_a_crowd,
    load,
    picture,
    prompt_of,
    reference_logprobs,
    request_of,
    run_alone,
    save_seeing_model,
)
from tests.sim.answers import drain, make_engine, submit
from tests.support.safetensors_file import safetensors_bytes
from tests.support.tiny_head import random_tensors
from tokenmill import LLM, SamplingParams
from tokenmill.exceptions import RequestFailedError, UnsupportedError, VLLMValidationError
from tokenmill.loading.budget import MemoryBudget
from tokenmill.runner.runtime import BLOCK_SIZE

TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
IDS = dict(zip(["image", "vision_start", "vision_end", "video"], range(3, 7), strict=True))
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 2048, "longest_edge": 2**24},
    "patch_size": 16,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}
TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "patch_size": 16}
FAMILIES = ["qwen3-vl", "qwen3-vl-moe", "qwen3.5-with-vision", "qwen3.5-moe-with-vision"]
REAL_TOWERS = {768: (3072, 12), 1024: (4096, 16), 1152: (4304, 16)}


def config_of(case, width=None):
    config = CASES[case] | {f"{name}_token_id": id_ for name, id_ in IDS.items()}
    tower = config["vision_config"] | TOWER | {"num_position_embeddings": 25}
    if width:
        inner, heads = REAL_TOWERS[width]
        tower |= {"hidden_size": width, "intermediate_size": inner, "num_heads": heads}
        tower |= {"depth": 1, "num_position_embeddings": 2304}
    elif "deepstack_visual_indexes" in tower:
        tower["deepstack_visual_indexes"] = [1, 2]
    text = config["text_config"] | {"max_position_embeddings": 512}
    return config | {"vision_config": tower, "text_config": text}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    @functools.cache
    def save(*which):
        folder = tmp_path_factory.mktemp("qwen")
        return save_seeing_model(folder, config_of(*which), PROCESSOR, TOKENS)

    return save


def processed(folder, images, **options):
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil.from_pretrained(folder, **options)
    return processor(images, return_tensors="pt")


@pytest.mark.parametrize(
    "which",
    [*zip(FAMILIES), (FAMILIES[2], 768), (FAMILIES[2], 1024), (FAMILIES[0], 1152)],
    ids=str,
)
def test_logprobs_match_with_pictures_of_unequal_size(seeing, which):
    import torch

    model = load(folder := seeing(*which))
    images = [picture(200, 90), picture(70, 150), picture(1, 1), picture(31, 140)]
    prompt = prompt_of(model, "Is ", images[0], " like ", *images[1:], "?")
    ids, logprobs = run_alone(model, prompt, max_tokens=12)
    kinds = torch.zeros(1, len(ids), dtype=torch.long)
    for span in prompt.spans:
        kinds[0, span.start : span.end] = 1
    reference = reference_logprobs(
        folder, ids, mm_token_type_ids=kinds, **processed(folder, images)
    )
    assert_matches(ids, logprobs, reference)


def test_experts_may_be_transposed_as_they_were_published(seeing, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = seeing("qwen3-vl-moe")
    file = shutil.copytree(folder, tmp_path / "published") / "model.safetensors"
    tensors = load_file(folder / file.name)
    stacks = {name: it.mT.contiguous() for name, it in tensors.items() if ".experts." in name}
    assert {it.shape for name, it in stacks.items() if "down" in name} == {(6, 64, 128)}
    save_file(tensors | stacks, file)
    models = load(folder), load(file.parent)
    first, second = (run_alone(it, prompt_of(it, picture(64, 64), "What?"))[1] for it in models)
    assert first.tolist() == second.tolist()


@pytest.mark.fuzz
def test_pixels_equal_those_of_transformers_at_any_size(seeing):
    folder, rng = seeing("qwen3-vl"), random.Random(0)
    vision = load(folder).vision
    for _ in range(80):
        sides = (rng.choice([rng.randint(1, 200), 16 * rng.randint(1, 12)]) for _ in range(2))
        image, least, most = picture(*sides), rng.randint(1, 9000), rng.randint(1, 30000)
        size = {"size": {"shortest_edge": least, "longest_edge": most}}
        options = rng.choice([size, {"max_pixels": most}, size | {"min_pixels": 999}, {}])
        pixels = vision.pixels(options)
        text, (source,) = vision.prepare(pixels, image)
        expected = processed(folder, [image], **options)
        _, down, across = (expected["image_grid_thw"][0] // 2).tolist()
        assert text == f"<|vision_start|>{'<|image_pad|>' * (across * down)}<|vision_end|>"
        assert vision.span_lengths(pixels, *image.size) == [source.num_rows] == [across * down]
        assert source.given.columns == across
        frame = expected["pixel_values"].numpy().reshape(-1, 3, 2, 256)[:, :, 0].reshape(-1, 768)
        np.testing.assert_array_equal(pixels.feed(16)(source.given, 0, len(frame)), frame)


def test_a_photograph_gets_the_default_budget_unless_more_is_asked_for(seeing):
    vision = load(seeing("qwen3-vl")).vision

    def tokens(options, base=None):
        return vision.span_lengths(vision.pixels(options, base), 4032, 3024)

    assert tokens({}) == [36 * 27]
    assert tokens({"max_pixels": 2**24}) == tokens({"size": {"longest_edge": 2**24}}) == [126 * 94]
    assert tokens({"min_pixels": 2**22}) == [73 * 55]
    assert tokens({"size": {"longest_edge": 2**22}}, vision.pixels({"max_pixels": 1})) == [73 * 55]
    with pytest.raises(VLLMValidationError, match="limit is 16,384"):
        tokens({"min_pixels": 2**26})
    with pytest.raises(VLLMValidationError, match=r"unknown field `height`"):
        tokens({"size": {"height": 64}})
    with pytest.raises(VLLMValidationError, match="max_pixels"):
        tokens({"max_pixels": 0})
    with pytest.raises(VLLMValidationError, match=r"201 x 1 pixels.*200 times"):
        vision.span_lengths(vision.pixels(), 201, 1)


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3.5-moe-with-vision"])
def test_a_picture_has_the_same_bits_in_a_crowd_and_is_read_once(seeing, case):
    assert_same_bits_in_a_crowd(seeing(case), picture(330, 190), picture(330, 190, seed=1))


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3.5-with-vision"])
def test_a_second_question_resumes_at_the_end_of_the_picture(seeing, case):
    model = load(seeing(case))
    engine = make_engine(model.runner)
    for question in ("What is this? " * 9, "Who made it? " * 9):
        prompt = prompt_of(model, "Look ", picture(330, 190), question)
        request = submit(engine, request_of(prompt, scored=False))
        drain(engine)
    assert engine.counters.prefix_cache_hits == prompt.spans[0].end // BLOCK_SIZE * BLOCK_SIZE
    alone = run_alone(model, prompt, scored=False)[1]
    assert [each.logprob for each in request.recipient[0].scores] == alone.tolist()


def test_a_picture_too_large_for_the_memory_fails_alone(seeing, monkeypatch):
    model = load(seeing("qwen3-vl"))
    monkeypatch.setattr("tokenmill.loading.vision.memory_budget", lambda: MemoryBudget(20 << 20))
    with pytest.raises(RequestFailedError, match=r"The tower needs .* only 20"):
        prompt_of(model, picture(64, 64), options={"min_pixels": 2**21})
    assert run_alone(model, prompt_of(model, picture(64, 64), "?"))[1].size


def asking(text, *images, **fields):
    prompt = "<|vision_start|><|image_pad|><|vision_end|>" * len(images) + text
    return {"prompt": prompt, "multi_modal_data": {"image": list(images)}, **fields}


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3.5-with-vision"])
def test_drafts_and_forks_after_a_picture_change_no_bit(seeing, case):
    folder, options = seeing(case), {"threads": 1, "kv_cache_memory_bytes": 64 << 20}
    prompts = [asking("ab, " * 12, picture(200, 90), picture(70, 150)), asking("?", picture(9, 9))]
    # The drafter is blind, so only flat odds let its guesses be right.
    params = SamplingParams(n=2, seed=3, temperature=2, max_tokens=60, logprobs=1, ignore_eos=True)
    expected = answers(LLM(str(folder), speculation=False, **options), prompts, params)
    with drafting(folder, folder, **options) as llm:
        assert [answers(llm, [prompt], params)[0] for prompt in prompts] == expected
        counters = llm.llm_engine.stats().counters
        assert 0 < counters.accepted_draft_tokens < counters.draft_tokens


def test_a_drafting_head_reads_pictures_and_changes_no_bit(seeing, tmp_path):
    from safetensors.torch import load_file, save_file

    case = "qwen3.5-moe-with-vision"
    folder = shutil.copytree(seeing(case), tmp_path / "headed")
    head = random_tensors(CASES[case]["text_config"])
    (folder / "head.safetensors").write_bytes(
        safetensors_bytes({name: each for name, each in head.items() if name.startswith("mtp.")})
    )
    tensors = {}
    for shard in folder.glob("*.safetensors*"):
        tensors |= load_file(shard) if shard.suffix == ".safetensors" else {}
        shard.unlink()
    save_file(tensors, folder / "model.safetensors")
    options = {"threads": 1, "kv_cache_memory_bytes": 64 << 20, "skip_tokenizer_init": False}
    prompts = [asking("ab, " * 12, picture(200, 90), picture(70, 150))]
    params = SamplingParams(seed=3, temperature=2, max_tokens=60, logprobs=1, ignore_eos=True)
    expected, guesses = answers(LLM(str(folder), speculation=False, **options), prompts, params), []
    for rows in 2048, 16:
        with drafting_head(str(folder), max_num_batched_tokens=rows, **options) as llm:
            assert answers(llm, prompts, params) == expected
            guesses.append(llm.guesses)
    assert guesses[0] == guesses[1] != {}


def test_a_requests_size_outranks_the_engines_max_pixels(seeing):
    options = {"threads": 1, "kv_cache_memory_bytes": 64 << 20}
    llm = LLM(str(seeing("qwen3-vl")), mm_processor_kwargs={"max_pixels": 4 * 32**2}, **options)
    larger = {"size": {"longest_edge": 16 * 32**2}}
    prompts = [asking("?", picture(256, 256), mm_processor_kwargs=it) for it in (None, larger)]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    assert [it.prompt_token_ids.count(IDS["image"]) for it in outputs] == [4, 16]


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3.5-with-vision"])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_text_has_the_same_bits_where_the_tower_cannot_run(seeing, tmp_path, case, quantization):
    blind = shutil.copytree(seeing(case), tmp_path / "blind")
    (blind / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | {"patch_size": 14}))
    first, second = (load(each, quantization=quantization) for each in (seeing(case), blind))
    prompt = prompt_of(first, "Only text.")
    assert run_alone(first, prompt)[1].tolist() == run_alone(second, prompt)[1].tolist()
    with pytest.raises(UnsupportedError, match=r"cannot read images.*patch_size"):
        second.require_vision("image")
