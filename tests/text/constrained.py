"""Drives a matcher as an engine does, with a script or with dice in place of a model."""

import numpy as np

from tokenmill.text.grammar.compiler import GrammarCompiler, compute_masks

EOS_IDS = [2, 0]


def compiler_for(tokenizer):
    return GrammarCompiler(tokenizer, len(tokenizer), EOS_IDS)


def allowed(matcher):
    (mask,) = compute_masks([matcher])
    assert mask is not None, matcher.error
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def can_write(tokenizer, matcher, text):
    """Whether the masks let a model write `text` and then end. It takes the longest tokens."""
    matcher, rest = matcher.copy(), text.encode()
    while rest:
        ids = allowed(matcher)
        starts = _tokens_that_start(tokenizer, rest)
        token_id = next((id_ for id_ in starts if id_ in ids), None)
        if token_id is None:
            return False
        assert matcher.accept(token_id), matcher.error
        rest = rest.removeprefix(tokenizer.token_bytes(token_id))
    return EOS_IDS[0] in allowed(matcher)


def random_output(tokenizer, matcher, rng, max_tokens=400, skip_special_tokens=True):
    """Favours the first few hundred tokens, which hold the quotes and brackets that end things."""
    matcher, output = matcher.copy(), []
    for _ in range(max_tokens):
        ids = allowed(matcher)
        token_id = int(rng.choice(ids[:120] if rng.random() < 0.9 else ids))
        if token_id in EOS_IDS:
            return tokenizer.decode(output, skip_special_tokens=skip_special_tokens)
        assert matcher.accept(token_id), matcher.error
        output.append(token_id)
    raise AssertionError(f"No end to {tokenizer.decode(output)!r}")


_IDS_BY_BYTES = {}


def _tokens_that_start(tokenizer, data):
    if tokenizer not in _IDS_BY_BYTES:
        _IDS_BY_BYTES[tokenizer] = {tokenizer.token_bytes(i): i for i in range(len(tokenizer))}
    ids = (_IDS_BY_BYTES[tokenizer].get(data[:length]) for length in range(24, 0, -1))
    return [token_id for token_id in ids if token_id is not None]
