"""Bounds on one request, set well above real use. docs/serving.md lists them with the engine's."""

MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 250_000  # Each becomes a Python object while the decoder holds the GIL.
MAX_PROMPTS = 1024
MAX_CHOICES = 16_384  # Prompts times n.
MAX_ECHOING_N = 128  # The n of a request whose every choice repeats the prompt.
MAX_TOKENIZE_CHARS = 4 * 2**20
MAX_DETOKENIZE_TOKENS = 2**20  # Joining their bytes holds the GIL, and takes 80 bytes for each.
MAX_REQUEST_ID_CHARS = 1024  # The id is repeated in every chunk.
