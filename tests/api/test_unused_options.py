"""An option of vLLM's that would change an answer, or guard something, is never just ignored."""

import dataclasses

import pytest

from tests.api.helpers import greedy, in_a_loop, invalid, last
from tokenmill import EngineArgs
from tokenmill.sampling_params import StructuredOutputsParams


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer_mode": "mistral"},
        {"max_num_queued_tokens": 10_000},
        {"fail_on_environ_validation": True},
        {"guided_decoding_backend": "xgrammar:disable-any-whitespace"},
        {"task": "embed", "convert": "classify"},
        {"override_pooler_config": {"dimensions": 8}, "pooler_config": {"dimensions": 16}},
        {"lora_modules": ["a=b"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_is_refused_by_name(options):
    with invalid(next(iter(options))):
        EngineArgs("m", **options)


def test_values_that_change_nothing_pass():
    older = {"task": "embed", "override_pooler_config": {"dimensions": 8}}
    args = EngineArgs(
        "m", tokenizer_mode="slow", guided_decoding_backend="xgrammar:no-fallback", **older
    )
    assert dataclasses.replace(args) == args
    assert args.ignored_options() == ["guided_decoding_backend"]


@in_a_loop
async def test_a_thought_that_the_constraint_would_cut_short_is_refused(make_async_llm):
    llm = make_async_llm()
    params = greedy(structured_outputs=StructuredOutputsParams(choice=["y"]))
    with invalid("reasoning_ended"):
        await last(llm.generate("Hi", params, "id", reasoning_ended=False))
    output = await last(llm.generate("Hi", params, "id", reasoning_ended=True))
    assert output.outputs[0].text == "y"
