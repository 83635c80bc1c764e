"""What each `format` means. One that is not named here is an annotation, as in the standard."""

import re
from typing import Any

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK, _FRACTION = "(?:[01][0-9]|2[0-3]):[0-5][0-9]", r"(?:\.[0-9]+)?"
# A leap second is spelt in UTC, where it can only end a day.
_TIME = (
    f"(?:{_CLOCK}:[0-5][0-9]{_FRACTION}(?:[zZ]|[+-]{_CLOCK})|23:59:60{_FRACTION}(?:[zZ]|[+-]00:00))"
)
_ATOM, _LABEL = r"[a-zA-Z0-9!#$%\x26'*+/=?^_`{|}\x7e-]+", "[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4, _GROUP = rf"{_OCTET}(?:\.{_OCTET}){{3}}", "[0-9a-fA-F]{1,4}"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})",
        *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8)),
        *(f"{_groups(left)}::(?:{_GROUP}:){{0,{5 - left}}}{_IPV4}" for left in range(6)),
    ]
)
_EMAIL = (
    rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\x5b\x5d-\x7e]|\\[ -\x7e])*")'
    rf"@(?:{_LABEL}(?:\.{_LABEL})*|\[(?:{_IPV4}|IPv6:(?:{_IPV6}))\])"
)
_UUID = "^H{8}-H{4}-%sH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
_IRI = {"pattern": r'^[a-zA-Z][a-zA-Z0-9+.-]*:[^\x00-\x20"<>\\^`{|}]*$', "format": "iri"}

OF_LLGUIDANCE = ("duration", "hostname", "ipv4", "uuid", "uri")
_OF_THE_VALIDATOR = "uri-reference iri-reference uri-template json-pointer relative-json-pointer"
_MEANINGS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in (*OF_LLGUIDANCE, *_OF_THE_VALIDATOR.split())},
    # llguidance's own versions of these allow 2026-02-29, or leave out valid forms.
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}[tT]{_TIME}$"},
    "email": {"pattern": f"^{_EMAIL}$"},
    "ipv6": {"pattern": f"^(?:{_IPV6})$"},
    "hostname": {"format": "hostname", "maxLength": 253},
    # A pattern beside a format keeps the model from a start that no ending could mend.
    "iri": _IRI,
    "url": _IRI,
    "idn-email": {"format": "idn-email", "pattern": r'^(?:[^\s@"]+|".*")@[^\s@]+$'},
    "idn-hostname": {"format": "idn-hostname", "pattern": r"^(?:[a-zA-Z0-9.-]|[^\x00-\x7f])+$"},
}


def restated(name: str) -> list[dict[str, Any]]:
    """The keywords that stand for a format: one set of them, or none."""
    if re.fullmatch("uuid[1-8]", name):
        return [{"pattern": _UUID % name[-1]}]
    return [_MEANINGS[name]] if name in _MEANINGS else []


def has_fixed_end(keywords: dict[str, Any]) -> bool:
    """Whether no valid string is the start of another."""
    fixed = (_MEANINGS[name] for name in ("date", "time", "date-time", "uuid"))
    return keywords in fixed or keywords.get("pattern", "").startswith(_UUID.partition("%")[0])
