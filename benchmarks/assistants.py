"""What an assistant costs at Gemma 4's published shapes, and what it would therefore gain.

python -m benchmarks.assistants [MODEL ...] [--formats Q4_K_M Q8_0] [--threads N]

It measures as benchmarks.heads does. The gain is calculated from the shares of three drafted tokens
that llama.cpp's PR 23398 reports as accepted for the 31B: 58% in Python code, and 70% in factual
answers. A model has six layers here, and their time is scaled to its own number. E4B's inputs for
each layer and its shared keys are left out. Assistants are in Q8_0, and E4B's has its centroids.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.heads import NUM_DRAFTED, measure, random_matrix
from tests.support.gguf_model import Blocks
from tests.support.tiny_gemma import assistant_shapes, layer_shapes, write_as_gguf

ACCEPTED = (0.58, 0.70)
VOCAB_SIZE, NUM_CENTROIDS = 262144, 2048
SLIDING, FULL = "sliding_attention", "full_attention"
LAYER_TYPES = [SLIDING] * 5 + [FULL]

_COMMON = {"vocab_size": VOCAB_SIZE, "head_dim": 256, "global_head_dim": 512}
_COMMON |= {"max_position_embeddings": 1024, "layer_types": LAYER_TYPES}
_E4B = _COMMON | {"num_key_value_heads": 2, "sliding_window": 512}
_12B = _COMMON | {"num_key_value_heads": 8, "sliding_window": 1024}
_12B |= {"num_global_key_value_heads": 1, "attention_k_eq_v": True}


def _sizes(width: int, mlp: int, heads: int) -> dict:
    return {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads}


MODELS = {  # With their numbers of layers, and their assistants.
    "E4B": (_E4B | _sizes(2560, 10240, 8), 42, _sizes(256, 2048, 4) | {"centroids": True}),
    "12B": (_12B | _sizes(3840, 15360, 16), 48, _sizes(1024, 8192, 16)),
}


def _tensors(shapes: dict[str, tuple[int, ...]], form: str) -> dict[str, Blocks | np.ndarray]:
    rng, tensors = np.random.default_rng(0), {}
    # Q4_K_M has more bits in the output matrix, and in half of these.
    wider = [f"{layer}.{it}" for layer in (0, 2, 4) for it in ("mlp.down_proj", "self_attn.v_proj")]
    for name, shape in shapes.items():
        is_wider = any(part in name for part in (*wider, "embed_tokens"))
        dtype = form if form == "Q8_0" else "Q6_K" if is_wider else "Q4_K"
        tensors[name] = np.full(shape, 0.5) if len(shape) == 1 else random_matrix(dtype, shape, rng)
    return tensors


def write_pair(folder: Path, config: dict, changes: dict, form: str) -> Path:
    shapes = layer_shapes(config, has_keys=True)
    shapes["model.embed_tokens.weight"] = VOCAB_SIZE, config["hidden_size"]
    model = write_as_gguf(folder / "model.gguf", "gemma4", config, _tensors(shapes, form))

    own = config | changes | {"layer_types": [SLIDING] * 3 + [FULL]}
    own["backbone_hidden_size"] = config["hidden_size"]
    shapes, order = assistant_shapes(own), {}
    if changes.get("centroids"):
        shapes["masked_embedding.centroids.weight"] = NUM_CENTROIDS, own["hidden_size"]
        order["masked_embedding.token_ordering"] = np.random.default_rng(0).permutation(VOCAB_SIZE)
    tensors = _tensors(shapes, "Q8_0") | order
    write_as_gguf(folder / "mtp-model.gguf", "gemma4-assistant", own, tensors)
    return model


def report(name: str, seconds: dict[str, float]) -> str:
    plain = seconds["plain"]
    rows = [seconds[str(count)] / plain for count in range(1, NUM_DRAFTED + 2)]
    guess = seconds["guess"] / plain
    gains = [(1 + NUM_DRAFTED * each) / (rows[-1] + NUM_DRAFTED * guess) for each in ACCEPTED]
    steps, gain = ", ".join(f"{it:.2f}" for it in rows), " to ".join(f"{it:.2f}" for it in gains)
    return f"| {name} | {plain * 1e3:.0f} ms | {steps} | {guess:.3f} | {gain} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    forms = ["Q4_K_M", "Q8_0"]
    parser.add_argument("--formats", nargs="+", choices=forms, default=forms)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    for name in set(args.models) - MODELS.keys():
        parser.error(f"no model is named {name}")

    print("| Gemma 4 | A plain step | Steps for 1 to 4 rows | For a guess | Gain, calculated |")
    print("|---" * 5 + "|")
    for name in args.models or MODELS:
        config, num_layers, changes = MODELS[name]
        for form in args.formats:
            with tempfile.TemporaryDirectory() as folder:
                path = write_pair(Path(folder), config, changes, form)
                seconds = measure(path, args.threads, args.rounds, num_layers / len(LAYER_TYPES))
            print(report(f"{name} {form}", seconds), flush=True)


if __name__ == "__main__":
    main()
