"""One model of each kind, which load in a moment."""

from tests.support.gguf_model import write_tiny_llama
from tests.support.tiny_encoder import write_encoder
from tokenmill.config import EngineArgs
from tokenmill.loading import load_model

LABELS = ["sad", "calm", "glad"]


def write_small_models(folder):
    return {
        "tiny": write_tiny_llama(folder / "tiny.gguf"),
        "second 100%": write_tiny_llama(folder / "second.gguf", seed=1),
        "embedder": write_encoder(folder / "embedder"),
        "reranker": write_encoder(folder / "reranker", ["LABEL_0"]),
        "classifier": write_encoder(folder / "classifier", LABELS),
    }


def load_small(path):
    cache = {"max_model_len": 256, "num_gpu_blocks_override": 48} if path.is_file() else {}
    return load_model(EngineArgs(path, threads=1, **cache))
