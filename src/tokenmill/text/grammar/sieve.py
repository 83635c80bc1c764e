"""Takes out of a mask the tokens that a watch would refuse."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.text.grammar.schema.watch import Risk, Watch
from tokenmill.text.grammar.schema.work import Work

Mask = NDArray[np.uint8]  # Token t is allowed if bit t % 8 of byte t // 8 is set.

# Tokens that are not tried within this stay in the mask, and are judged if they are drawn.
_MASK_WORK = 400_000
_TOKEN_WORK = 50
_WHOLE_VALUE = rb'[\[{].*[\]}]|".*"|[:,\[].*\w.*[\s,\]}]|,\s*".|true|false|null'
_RISKY = {
    Risk.WHOLE_VALUE: rb"%s|\w[\s,\]}]" % _WHOLE_VALUE,
    Risk.BRACKET: rb"%s|\w[\s,]|[\]}]" % _WHOLE_VALUE,
    Risk.STRING_THEN_VALUE: rb'".*(?:%s)' % _WHOLE_VALUE,
    Risk.STRING_THEN_BRACKET: rb'".*(?:%s|[\]}])' % _WHOLE_VALUE,
    Risk.QUOTE: rb'"',
}
_STRUCTURE = re.compile(rb'["\]},]|\S\s|true|false|null')  # Every risky token has this.


class Sieve:
    """Only tokens that could close a value are tried, and they are few."""

    def __init__(self, tokens: Sequence[bytes], num_mask_bytes: int) -> None:
        self._tokens = tokens
        self._num_bytes = num_mask_bytes
        ids = [id_ for id_, token in enumerate(tokens) if _STRUCTURE.search(token)]
        self._risky = {Risk.ANY: ~self._mask_of([])}
        for risk, pattern in _RISKY.items():
            search = re.compile(pattern, re.DOTALL).search
            self._risky[risk] = self._mask_of([id_ for id_ in ids if search(tokens[id_])])
        self._by_ending: dict[bytes, list[int]] = {}  # By their text up to each quote.
        for id_ in ids:
            for quote in re.finditer(b'"', tokens[id_]):
                self._by_ending.setdefault(tokens[id_][: quote.end()], []).append(id_)
        digits = [id_ for id_, token in enumerate(tokens) if token.isdigit()]
        self._risky[Risk.NOT_DIGITS] = ~self._mask_of(digits)

    def sift(self, mask: Mask, watch: Watch) -> bool:
        """Changes the mask in place. False if no token is left."""
        if (risk := watch.risk()) is None:
            return True
        risky = self._risky[risk].copy()
        for ending in watch.repeats():
            for token_id in self._by_ending.get(ending, ()):
                risky[token_id // 8] |= 1 << token_id % 8
        risky &= mask
        places = np.flatnonzero(risky.view(np.uint32) != 0)
        work, has_refused = Work(_MASK_WORK), False
        for place, bits in zip(places.tolist(), risky.view("<u4")[places].tolist(), strict=True):
            while bits and work.left >= 0:
                token_id = 32 * place + (bits & -bits).bit_length() - 1
                bits &= bits - 1
                work.left -= _TOKEN_WORK + len(watch.text) // 1024
                if watch.after(self._tokens[token_id], work) is None and work.left >= 0:
                    mask[token_id // 8] &= 0xFF ^ (1 << token_id % 8)
                    has_refused = True
        return not has_refused or bool(mask.any())

    def _mask_of(self, token_ids: list[int]) -> Mask:
        bits = np.zeros(8 * self._num_bytes, np.uint8)
        bits[token_ids] = 1
        return np.packbits(bits, bitorder="little")
