"""How each byte-level BPE splits text into words before it merges them.

A GGUF file does not hold the rule, only llama.cpp's name for it, in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left.
    whole_words: bool = False  # A word that is a token is taken as it is, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.
    nfc: bool = False  # llama.cpp skips this step, but the models were trained with it.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A space or a symbol that is joined to the word after it.
_LETTERS = _LEAD + r"\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SYMBOLS_AND_BREAKS = _SYMBOLS + r"[\r\n]*"
_SYMBOLS_AND_SLASHES = _SYMBOLS + r"[\r\n/]*"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACE = r"\s*[\r\n]+|" + _BLANKS


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_GPT2 = _any_of("'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _BLANKS)
_GPT4 = _any_of(_CONTRACTION, _LETTERS, _THREE_DIGITS, _SYMBOLS_AND_BREAKS, _SPACE)
_QWEN2 = _any_of(_CONTRACTION, _LETTERS, _DIGIT, _SYMBOLS_AND_BREAKS, _SPACE)
_QWEN35 = _any_of(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACE
)
_TEKKEN = _any_of(*_CASED_WORDS, _DIGIT, _SYMBOLS_AND_SLASHES, _SPACE)
_GPT4O = _any_of(
    *(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS),
    _THREE_DIGITS,
    _SYMBOLS_AND_SLASHES,
    _SPACE,
)
_BAILING = _any_of(_CONTRACTION, _LETTERS, _DIGIT, _SYMBOLS_AND_BREAKS, r"\s*[\r\n]", _BLANKS)
_SEED = _any_of(_CONTRACTION, _LETTERS, _DIGIT, _SYMBOLS, _SPACE)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _any_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACE,
    ),
)

_NAMES_OF_RULES = {
    SplitRule((_GPT2,)): (
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
        "roberta-bpe jina-es jina-de jina-v2-es jina-v2-de"
    ),
    SplitRule((_GPT2,), nfc=True): "modern-bert",
    SplitRule((_DIGIT, _GPT2)): (
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2"
    ),
    SplitRule((_GPT4,)): "dbrx chatglm-bpe",
    # llama.cpp does not take whole words for smaug-bpe, but SmolLM3, which has that name, does.
    SplitRule((_GPT4,), whole_words=True): "glm4 smaug-bpe",
    SplitRule((_GPT4,), whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2"
    ),
    SplitRule((_QWEN2,), nfc=True): "qwen2 deepseek-r1-qwen",
    SplitRule((_QWEN2,)): "stablelm2 hunyuan solar-open kormo megrez grok-2",
    SplitRule((_QWEN35,), nfc=True): "qwen35",
    SplitRule((_TEKKEN,), whole_words=True, adds_bos=True): "tekken pixtral",
    SplitRule((_GPT4O,)): "gpt-4o llama4 kanana2 minimax-m2",
    SplitRule((_BAILING,)): "bailingmoe bailingmoe2 llada-moe",
    SplitRule((_SEED,)): "seed-coder",
    SplitRule((_BLOOM,)): "bloom poro-chat gpt3-finnish",
    SplitRule((_BLOOM, _DIGIT)): "viking",
    SplitRule(_FALCON): "falcon",
    SplitRule(_DEEPSEEK_CODER): "deepseek-coder",
    SplitRule(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense joyai-llm",
}
SPLIT_RULES = {name: rule for rule, names in _NAMES_OF_RULES.items() for name in names.split()}
