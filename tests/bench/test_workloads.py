import json
import math
import random
from collections import Counter

import numpy as np
import pytest

from tokenmill.bench.workload.arrivals import Ramp, arrival_times
from tokenmill.bench.workload.files import CustomDataset, ShareGPTDataset
from tokenmill.bench.workload.samples import Sample, number_requests, oversample
from tokenmill.bench.workload.synthetic import PrefixRepetitionDataset, RandomDataset
from tokenmill.exceptions import TokenmillError
from tokenmill.text.tokenizer.tokenizer import Tokenizer

PROMPTS = ["one\u2028two", "café\r\n猫", " three\x85"]
ROWS = [{"prompt": prompt, "output_tokens": 3 + i} for i, prompt in enumerate(PROMPTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def draw(smol_tokenizer):
    def samples(dataset, count=100, seed=0, tokenizer=smol_tokenizer):
        return list(dataset.samples(tokenizer, count, random.Random(seed)))

    return samples


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "rows.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def dialogue(*lengths):
    return {"conversations": [{"from": "x", "value": " the" * length} for length in lengths]}


def test_random_prompts_have_the_length_asked_and_no_special_token(draw, smol_tokenizer):
    samples = draw(RandomDataset(input_len=200, output_len=7), count=40)
    encoded = [smol_tokenizer.encode(sample.prompt) for sample in samples]
    assert [len(ids) for ids in encoded] == [sample.prompt_len for sample in samples] == [200] * 40
    assert not {token_id for ids in encoded for token_id in ids} & set(
        smol_tokenizer.all_special_ids
    )
    assert len({sample.prompt for sample in samples}) == 40


def test_the_input_length_counts_a_token_that_the_tokenizer_adds(
    draw, smol_tokenizer_folder, tmp_path
):
    definition = json.loads((smol_tokenizer_folder / "tokenizer.json").read_text("utf-8"))
    single = [
        {"SpecialToken": {"id": "bos", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": {"bos": {"id": "bos", "ids": [1], "tokens": ["<|im_start|>"]}},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = Tokenizer.load(tmp_path)
    (sample,) = draw(RandomDataset(20, 1), count=1, tokenizer=tokenizer)
    assert len(tokenizer.encode(sample.prompt, add_special_tokens=False)) == 19
    assert sample.prompt_len == 20


def test_random_lengths_cover_their_range_on_top_of_a_shared_prefix(draw, smol_tokenizer):
    samples = draw(RandomDataset(10, 4, prefix_len=33, range_ratio=0.5), count=200)
    assert {sample.prompt_len for sample in samples} == set(range(33 + 5, 33 + 16))
    assert {sample.output_len for sample in samples} == set(range(2, 7))
    assert len({tuple(smol_tokenizer.encode(sample.prompt)[:30]) for sample in samples}) == 1


def test_the_seed_decides_the_prompts(draw):
    dataset = RandomDataset(16, 4)
    assert draw(dataset, 3, seed=1) == draw(dataset, 3, seed=1) != draw(dataset, 3, seed=2)


def test_prefix_repetition_rounds_down_and_shuffles(draw):
    samples = draw(PrefixRepetitionDataset(40, 10, num_prefixes=3, output_len=2), count=14)
    starts = [sample.prompt[:80] for sample in samples]
    assert list(Counter(starts).values()) == [4, 4, 4]
    assert starts != sorted(starts, key=starts.index)
    assert {sample.prompt_len for sample in samples} == {50}
    with pytest.raises(TokenmillError, match="2 prompts are too few for 3 prefixes"):
        draw(PrefixRepetitionDataset(40, 10, 3, 2), count=2)


def test_sharegpt_keeps_exactly_the_rows_within_its_limits(draw, saved):
    kept = [(4, 4), (1024, 1024), (5, 6, 3000)]
    skipped = [(), (9,), (3, 9), (9, 3), (1025, 9), (1024, 1025)]
    path = saved(json.dumps([{"id": 1}, *(dialogue(*lengths) for lengths in skipped + kept)]))
    samples = draw(ShareGPTDataset(path, shuffle=False))
    assert [(s.prompt_len, s.output_len) for s in samples] == [lengths[:2] for lengths in kept]
    fixed = draw(ShareGPTDataset(path, output_len=2, shuffle=False), count=3)
    assert [(s.prompt_len, s.output_len) for s in fixed] == [(9, 2), (1024, 2), (4, 2)]
    with pytest.raises(TokenmillError, match="no usable row among its 3"):
        draw(ShareGPTDataset(saved(LINES)))


def test_custom_prompts_get_the_chat_template(draw, saved):
    (sample,) = draw(CustomDataset(saved('{"prompt": "hi"}'), output_len=9))
    assert sample.prompt.endswith("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")
    assert sample.output_len == 9


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip("\n"),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        LINES.replace("\n", "\r\n"),
        "\n \n" + LINES.replace("\n", "\n\t\n"),
        LINES.replace("\n", "\n\ufeff"),
        LINES.replace(": 3", ': "3"').replace(": 4", ": 4.0"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
        "".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=range(12),
)
def test_a_file_reads_the_same_however_it_was_saved(draw, saved, content):
    samples = draw(CustomDataset(saved(content), None, apply_chat_template=False, shuffle=False))
    assert [(s.prompt, s.output_len) for s in samples] == list(zip(PROMPTS, [3, 4, 5], strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '\n{"prompt": "cut\n' + LINES, "line 5: it is not valid JSON"),
        (LINES + '{"prompt": "a"\n' + LINES, "line 4: it is not valid JSON"),
        (LINES + '{"text": "a"}', "line 4: Object missing required field `prompt`"),
        (LINES + '{"prompt": 7}', "line 4: Expected `str`, got `int` - at `$.prompt`"),
        (LINES + '{"prompt": ""}', "line 4: Expected `str` of length >= 1"),
        (LINES + '{"prompt": "a"}', "line 4: Object missing required field `output_tokens`"),
        (LINES + '{"prompt": "a", "output_tokens": 0}', "line 4: Expected `int` >= 1"),
        (LINES + '{"prompt": "\\ud83c"}', "line 4: the text has half a character"),
        (LINES + '{"prompt":' + "[" * 100_000, "line 4: it is nested too deeply"),
        (json.dumps([*ROWS, None], indent=1), "line 14: it is not a JSON object"),
        ("[\n" + LINES, "line 5: the file ends before its array is closed"),
        ("\n\n", "has no rows"),
        ("[]", "has no rows"),
    ],
    ids=range(13),
)
def test_a_bad_row_is_named_by_its_line_even_if_it_would_not_be_drawn(
    draw, saved, content, message
):
    with pytest.raises(TokenmillError, match=r"rows\.json") as refusal:
        draw(CustomDataset(saved(content), None, shuffle=False), count=1)
    assert message in str(refusal.value)


def test_one_sample_makes_any_number_of_requests_with_their_own_ids():
    requests = number_requests(oversample([Sample("a", 1, 1)], 100, random.Random(0)), "p-")
    assert [request.id for request in requests] == [f"p-{number}" for number in range(100)]


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_keep_the_rate_and_have_the_spread_of_their_gamma_distribution(burstiness):
    times = arrival_times(20_000, 50.0, burstiness, seed=3)
    gaps = np.diff([0, *times])
    assert times[-1] == pytest.approx(400)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


def test_an_unlimited_rate_sends_everything_at_once():
    assert arrival_times(3, math.inf, 1, seed=0) == [0, 0, 0]


@pytest.mark.parametrize(("strategy", "middle_rate"), [("linear", 5), ("exponential", 4)])
def test_a_ramp_moves_the_rate_from_the_first_request_to_the_last(strategy, middle_rate):
    gaps = np.diff([0, *arrival_times(3, Ramp(strategy, 2, 8), math.inf, seed=0)])
    assert 1 / gaps == pytest.approx([2, middle_rate, 8])
