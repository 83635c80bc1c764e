"""The real models that tests download by name."""

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5_SMALL = "intfloat/e5-small-v2"
MS_MARCO_MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
