"""Checks pooling models' real weights against sentence-transformers. Fails if they disagree.

python -m benchmarks.check_pooling [MODEL ...]
"""

import argparse

import numpy as np
import sentence_transformers as st

from benchmarks.workloads import passages
from tests.support.real_models import MINILM, MPNET, MS_MARCO_MINILM
from tokenmill import LLM
from tokenmill.checkpoint.source import ModelSource

MODELS = [
    MINILM,
    MPNET,
    "intfloat/e5-small-v2",
    MS_MARCO_MINILM,
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
LEAST_COSINE = {None: 0.9999, "int8": 0.999}
SCORE_TOLERANCE = 0.02
QUERY = "How does the mill work?"
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


def check(name: str, texts: list[str]) -> bool:
    source = ModelSource(name)
    # sentence-transformers takes the mean of a model that has none of its files.
    pooler = None if source.has_file("modules.json") else {"pooling_type": "MEAN"}
    if LLM(name).model_config.pooling.labels:
        scores = [each.outputs.score for each in LLM(name).score(QUERY, texts, **CUT)]
        expected = st.CrossEncoder(str(source.folder())).predict([(QUERY, text) for text in texts])
        error = np.abs(scores - expected).max()
        print(f"{name}: the largest error of a score is {error:.4f}")
        return error <= SCORE_TOLERANCE
    expected = st.SentenceTransformer(str(source.folder())).encode(texts, normalize_embeddings=True)
    passed = True
    for quantization, least in LEAST_COSINE.items():
        outputs = LLM(name, quantization=quantization, pooler_config=pooler).embed(texts, **CUT)
        cosine = (np.array([each.outputs.embedding for each in outputs]) * expected).sum(1).min()
        print(f"{name}, {quantization or 'default'}: the least cosine is {cosine:.6f}")
        passed &= cosine >= least
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    results = [check(name, passages(32)) for name in parser.parse_args().models]
    if not all(results):
        raise SystemExit("The check failed.")


if __name__ == "__main__":
    main()
