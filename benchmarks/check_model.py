"""Checks a model's real weights against transformers in float32. Fails if they disagree.

python -m benchmarks.check_model ibm-granite/granite-4.0-350m

tokenmill continues each prompt greedily. transformers then scores the same tokens in one pass, so
its own greedy continuation is the same exactly if its top token is ours at every position.
For a GGUF file, transformers reads the same file, and needs the package `accelerate` for that.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.source import ModelSource

TOP = 5
PROMPTS = [
    "The three longest rivers in Europe are",
    "def is_prime(n: int) -> bool:\n",
    Path(__file__).with_name("english.txt").read_text()[:1200],
]
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def generate(model: str, dtype: str, max_tokens: int) -> list:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=TOP, ignore_eos=True)
    llm = LLM(model, dtype=dtype, max_model_len=1024, generation_config="vllm")
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    if llm.get_tokenizer().chat_template:
        results += llm.chat(QUESTION, params, use_tqdm=False)
    return results


def load_reference(model: str):
    transformers.logging.disable_progress_bar()
    source = ModelSource(model)
    file = source.gguf()
    folder = file.path.parent if file else source.folder()
    options = {"gguf_file": file.path.name} if file else {}
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--tolerance", type=float, default=0.02, help="for each logprob")
    args = parser.parse_args()

    results = generate(args.model, args.dtype, args.max_tokens)
    reference = load_reference(args.model)
    same, chosen_errors, errors = [], [], []
    for result in results:
        [output] = result.outputs
        tokens = torch.tensor([[*result.prompt_token_ids, *output.token_ids[:-1]]])
        with torch.no_grad():
            logits = reference(tokens, use_cache=False, logits_to_keep=args.max_tokens).logits
        expected = logits[0].log_softmax(-1).numpy()
        same += list(expected.argmax(-1) == output.token_ids)
        for chosen, ours, theirs in zip(output.token_ids, output.logprobs, expected, strict=True):
            chosen_errors.append(abs(ours[chosen].logprob - theirs[chosen]))
            errors += [abs(entry.logprob - theirs[token]) for token, entry in ours.items()]

    print(f"{args.model}: {sum(same)} of {len(same)} greedy tokens equal transformers'.")
    for name, values in ("the chosen tokens", chosen_errors), (f"the top {TOP}", errors):
        print(f"Logprob error of {name}: mean {np.mean(values):.4f}, largest {max(values):.4f}.")
    if not all(same) or not max(errors) <= args.tolerance:
        raise SystemExit("The check failed.")


if __name__ == "__main__":
    main()
