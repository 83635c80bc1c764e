"""Each key of generation_config.json is honoured, cannot change an answer, or is refused."""

import json

import pytest

from tests.api.helpers import generate_one, greedy, invalid
from tests.support.refusal import refused
from tests.support.tiny_model import SMALLEST_CONFIG, write_llama
from tokenmill import LLM, SamplingParams
from tokenmill.loading.defaults import APPLIED
from tokenmill.loading.generation_keys import HARMLESS, UNSUPPORTED
from tokenmill.sampling_params import BeamSearchParams, StructuredOutputsParams

EOS = 28  # The model draws it early after the second prompt.
CONFIG = SMALLEST_CONFIG | {"eos_token_id": EOS}
# With 32 tokens, phrases recur and answers end. The last prompt makes drafts.
PROMPTS = [[5], [9, 4, 17], [30, 8, 8, 21, 6, 13], [3, 7, 11, 19] * 5]
SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 64}
BARE = SMALL | {"skip_tokenizer_init": True, "dtype": "float32"}


def publish(folder, **keys):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS} | keys))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path / "model", CONFIG)


@pytest.fixture
def with_tokenizer(tiny_folder):
    return lambda **keys: LLM(tiny_folder, override_generation_config=keys, **SMALL)


def tokens_of(llm, params=None):
    return [each.outputs[0].token_ids for each in llm.generate(PROMPTS, params, use_tqdm=False)]


def tokens_of_transformers(folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [model.generate(torch.tensor([ids]))[0, len(ids) :].tolist() for ids in PROMPTS]


def defaults(folder, **options):
    return LLM(folder, **BARE, **options).get_default_sampling_params()


def test_every_field_of_transformers_has_one_place():
    import transformers

    places = [*APPLIED, *HARMLESS, *UNSUPPORTED, "max_length"]
    assert len(places) == len(set(places))
    assert vars(transformers.GenerationConfig()).keys() - places == set()


# Each is made from the answers that the model gives with no rule, so that it changes them.
RULES = {
    "suppress_tokens": lambda plain: [plain[0][1], plain[2][0], 10**6],
    "begin_suppress_tokens": lambda plain: [each[0] for each in plain],
    "bad_words_ids": lambda plain: [[17, plain[1][0]], plain[0][:3], plain[2][:1], [EOS]],
    "sequence_bias": lambda plain: [[[6], 2.5], [[6, 13, 20], 9.0], [plain[0][:2], -9.0]],
    "min_new_tokens": lambda _: 25,
    "min_length": lambda _: 30,
    "repetition_penalty": lambda _: 1.6,
    "no_repeat_ngram_size": lambda _: 2,
}


@pytest.mark.parametrize("keys", [*([key] for key in RULES), list(RULES)], ids="+".join)
def test_greedy_tokens_are_those_of_transformers(folder, keys):
    base = {"do_sample": False, "temperature": 0.7, "max_new_tokens": 40}
    plain = tokens_of(LLM(publish(folder, **base), **BARE))
    llm = LLM(publish(folder, **base, **{key: RULES[key](plain) for key in keys}), **BARE)
    assert tokens_of(llm) == tokens_of_transformers(folder) != plain
    if "repetition_penalty" not in keys:  # The rest hold for a caller's own params too.
        assert tokens_of(llm, greedy(40)) == tokens_of(llm)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_no_n_gram_repeats_in_forks_or_drafts(folder, size):
    publish(folder, no_repeat_ngram_size=size, suppress_tokens=[EOS])
    params = SamplingParams(n=4, seed=1, temperature=0.2, max_tokens=20 if size == 1 else 100)
    llm, prompt = LLM(folder, **BARE), PROMPTS[-1]
    choices = generate_one(llm, prompt, params).outputs
    assert llm.llm_engine.stats().counters.forks
    assert choices == generate_one(LLM(folder, speculation=False, **BARE), prompt, params).outputs
    for choice in choices:
        ids = prompt + choice.token_ids
        grams = [tuple(ids[end - size : end]) for end in range(size, len(ids) + 1)]
        assert len(choice.token_ids) == params.max_tokens
        assert all(grams.count(gram) == 1 for gram in grams[-params.max_tokens :])


def test_a_draft_that_a_rule_forbids_is_turned_down(folder):
    looping = {
        "sequence_bias": [[[3, 7], 99.0], [[7, 11], 99.0], [[11, 19], 99.0], [[19, 3], 99.0]]
    }
    llm = LLM(publish(folder, **looping, no_repeat_ngram_size=30), **BARE)
    (choice,) = generate_one(llm, PROMPTS[-1], greedy(14)).outputs
    assert llm.llm_engine.stats().counters.accepted_draft_tokens
    assert choice.token_ids[:13] == PROMPTS[-1][:13] and choice.token_ids[13] != 7


def test_one_beam_follows_the_rules_as_a_greedy_answer_does(folder):
    plain = tokens_of(LLM(publish(folder), **BARE), greedy(20))
    keys = {key: rule(plain) for key, rule in RULES.items() if key != "repetition_penalty"}
    llm = LLM(publish(folder, **keys), **BARE)
    outputs = llm.beam_search(PROMPTS, BeamSearchParams(1, 20, ignore_eos=True))
    beams = [each.sequences[0].tokens[-20:] for each in outputs]
    assert beams == tokens_of(llm, greedy(20, ignore_eos=True)) != plain


def test_without_the_file_its_keys_are_read_from_the_config(tmp_path):
    keys = {"no_repeat_ngram_size": 2, "max_new_tokens": 6, "do_sample": False, "top_k": 50}
    folder = write_llama(tmp_path, CONFIG | keys)
    llm = LLM(folder, **BARE)
    assert llm.get_default_sampling_params() == SamplingParams(max_tokens=6)
    assert tokens_of(llm, greedy(6)) == tokens_of_transformers(folder)
    assert defaults(publish(folder)) == SamplingParams()


def test_max_length_cuts_no_answer_and_is_named(folder, caplog):
    llm = LLM(publish(folder, max_length=10, suppress_tokens=[EOS]), **BARE)
    assert "['max_length']" in caplog.text
    assert llm.get_default_sampling_params() == SamplingParams()
    assert list(map(len, tokens_of(llm, greedy(None)))) == [128 - len(each) for each in PROMPTS]
    with invalid("override_generation_config", "max_length", "max_new_tokens"):
        defaults(folder, override_generation_config={"max_length": 12})


def test_a_requests_own_limits_outrank_the_models_least_length(folder):
    llm = LLM(publish(folder, min_new_tokens=6), **BARE)

    def length(max_tokens=20, **fields):
        params = greedy(max_tokens, logit_bias={EOS: 100}, **fields)
        return len(generate_one(llm, [5], params).outputs[0].token_ids)

    assert (length(), length(3), length(min_tokens=1), length(min_tokens=9)) == (7, 3, 2, 10)


def test_the_options_replace_or_drop_keys(folder, tmp_path):
    publish(folder, do_sample=False, top_p=0.5, suppress_tokens=[9], bad_words_ids=[[8]])
    for override, expected in [
        ({}, SamplingParams(temperature=0)),
        ({"temperature": 0.4}, SamplingParams(temperature=0.4, top_p=0.5)),
        ({"do_sample": True, "top_p": None, "num_beams": 1}, SamplingParams()),
        ({"do_sample": False, "temperature": 0.4}, SamplingParams(temperature=0)),
    ]:
        assert defaults(folder, override_generation_config=override) == expected

    def drawable(**options):
        llm = LLM(folder, **BARE, **options)
        return [t for t in (8, 9) if [t] in tokens_of(llm, greedy(1, logit_bias={t: 100}))]

    assert drawable() == []
    assert drawable(generation_config="vllm") == [8]
    assert drawable(override_generation_config={"suppress_tokens": None}) == [9]
    with refused("no generation_config.json"):
        drawable(generation_config=tmp_path)
    assert drawable(generation_config=publish(tmp_path)) == [8]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("typical_p", 0.9),
        ("forced_bos_token_id", 0),
        ("top_p", 7),
        ("max_new_tokens", 0),
        ("do_sample", "no"),
        ("stop_strings", [""]),
        ("suppress_tokens", 5),
        ("bad_words_ids", [[]]),
        ("sequence_bias", [[[5], "high"]]),
        ("sequence_bias", [5]),
        ("no_repeat_ngram_size", -1),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_a_way_round(folder, key, value):
    with invalid("override_generation_config", key):
        defaults(folder, override_generation_config={key: value})
    publish(folder, **{key: value})
    with refused("generation_config.json", f"--override-generation-config '{{\"{key}\": null}}'"):
        defaults(folder)
    assert defaults(folder, override_generation_config={key: None}) == SamplingParams()
    assert LLM(folder, runner="pooling", **BARE).embed([[5]], use_tqdm=False)


def test_a_vendors_key_is_named_and_a_misspelt_override_is_refused(folder, caplog):
    keys = {"chat_format": "chatml", "length_penalty": 2.0, "bad_words_ids": [], "top_h": None}
    assert defaults(publish(folder, **keys)) == SamplingParams()
    assert "['chat_format']" in caplog.text
    assert defaults(folder, override_generation_config=keys) == SamplingParams()
    for key, value in [("temprature", 0), ("eos_token_id", [10**6])]:
        with invalid("override_generation_config", key):
            defaults(folder, override_generation_config={key: value})


def test_each_rule_enters_the_fingerprint(folder):
    changes = [{}, *({key: rule(PROMPTS[::-1])} for key, rule in RULES.items())]
    llms = (LLM(publish(folder, **change), **BARE) for change in changes)
    assert len({llm.llm_engine.info.fingerprint for llm in llms}) == len(changes)


def test_stop_strings_end_an_answer_as_in_transformers(with_tokenizer, tiny_folder):
    import torch
    import transformers

    plain = generate_one(with_tokenizer(), "Hi", greedy(12))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    stop = tokenizer.decode(plain.outputs[0].token_ids[4:6])[1:-1]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)
    prompt = torch.tensor([plain.prompt_token_ids])
    theirs = model.generate(prompt, max_new_tokens=12, stop_strings=[stop], tokenizer=tokenizer)

    llm = with_tokenizer(stop_strings=stop)
    for fields in ({}, {"stop": "another"}, {"detokenize": False}):
        (choice,) = generate_one(llm, "Hi", greedy(12, **fields)).outputs
        assert choice.token_ids == theirs[0, prompt.shape[1] :].tolist()
        assert choice.stop_reason == stop and bool(choice.text) == fields.get("detokenize", True)
    assert generate_one(llm, "Hi", greedy(12, ignore_eos=True)).outputs == plain.outputs
    with invalid("params", "stop_strings"):
        llm.beam_search(["Hi"], BeamSearchParams(2, 4))
    with refused("stop_strings", "skip_tokenizer_init"):
        defaults(tiny_folder, override_generation_config={"stop_strings": stop})


def test_bans_hold_under_a_grammar_or_end_the_request(with_tokenizer, tokenizer):
    llm = with_tokenizer(suppress_tokens=tokenizer.encode("12345678"), min_new_tokens=50)

    def choices(regex):
        constraint = StructuredOutputsParams(regex=regex)
        return generate_one(llm, "Hi", SamplingParams(4, structured_outputs=constraint)).outputs

    for choice in choices("[0-9]{6}"):
        assert choice.finish_reason == "stop" and set(choice.text) <= {"0", "9"}
    assert {choice.finish_reason for choice in choices("0[1-8]")} == {"error"}
