"""Real models against transformers in float32."""

import pytest

from tests.api.helpers import greedy
from tests.support.real_models import SMOLLM2_135M, SMOLLM2_360M
from tokenmill import LLM
from tokenmill.checkpoint.source import ModelSource

TOLERANCE = 0.02
CARGO = ("rye", "salt", "timber", "wool", "slate", "apples", "lamp oil")
LOG = " ".join(
    f"On day {day} the barge brought {day * 37 % 90 + 3} crates of {CARGO[day % 7]} to the mill."
    for day in range(1, 58)
)
CONVERSATIONS = [
    [{"role": "user", "content": "Why does a river bend? Ça va, 猫 🦉"}],
    [
        {"role": "system", "content": "You write Python."},
        {"role": "user", "content": "Say hello."},
        {"role": "assistant", "content": "print('hello')"},
        {"role": "user", "content": "Now sort a list of words by length."},
    ],
    [{"role": "user", "content": f"{LOG}\n\nDescribe this log in a few sentences."}],
]


@pytest.mark.parametrize("name", [SMOLLM2_135M, SMOLLM2_360M])
def test_greedy_chat_has_the_tokens_and_logprobs_of_transformers(name):
    import torch
    import transformers

    outputs = LLM(name).chat(CONVERSATIONS, greedy(24, logprobs=5), use_tqdm=False)
    assert len(outputs[-1].prompt_token_ids) > 1000

    folder = ModelSource(name).folder()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for conversation, output in zip(CONVERSATIONS, outputs, strict=True):
        (choice,) = output.outputs
        prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)[
            "input_ids"
        ]
        assert output.prompt_token_ids == prompt
        assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        assert len(choice.token_ids) >= 10

        with torch.no_grad():  # Given our tokens, it must find each the best, or nearly tied.
            ids = torch.tensor([prompt + choice.token_ids[:-1]])
            logits = model(ids, use_cache=False, logits_to_keep=len(choice.token_ids)).logits[0]
        rows = zip(choice.token_ids, choice.logprobs, logits.log_softmax(-1), strict=True)
        for token, ours, theirs in rows:
            assert theirs.max() - theirs[token] < TOLERANCE
            for other, entry in ours.items():
                assert entry.logprob == pytest.approx(theirs[other].item(), abs=TOLERANCE)
