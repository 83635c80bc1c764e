"""Files as people save them, read in pieces of any size."""

import json
import random
import tracemalloc

import pytest

from tests.support.fuzz import examples
from tokenmill.exceptions import TokenmillError
from tokenmill.utils.json_rows import BrokenRow, JsonRow, RowScanner
from tokenmill.utils.textfile import read_pieces

ROWS = [{"a": "é\u2028猫 }{ ]", "b": [{"c": 1.5}]}, {"a": True}, {"a": {"b": None}}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "".join(f"{line}\n" for line in LINES)
SAVED = {
    "clean": CLEAN.encode(),
    "no last line end": CLEAN.rstrip().encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "joined with marks": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "two marks": f"\ufeff{CLEAN}".encode("utf-8-sig"),
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\t\n")).encode(),
    "commas": CLEAN.replace("\n", ",\n").encode(),
    "no line ends": "".join(LINES).encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.fixture(params=[1, 7, 10**6], ids="pieces of {}".format)
def scan(request, tmp_path):
    def scan(data, limit=10**5, id_key=""):
        path = tmp_path / "rows"
        path.write_bytes(data)
        return list(RowScanner(path, read_pieces(path, request.param), limit, id_key).rows())

    return scan


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_like_a_clean_one(scan, name):
    assert [row.value for row in scan(SAVED[name])] == ROWS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"a": "cut', "not valid JSON"),
        (b'{"a": [', "not valid JSON"),
        (b'{"a":', "not valid JSON"),
        (b"{", "not valid JSON"),
        (b"{'a': 1}", "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b"]", "not a JSON object"),
        (b'"a": {"b": 1}', "not a JSON object"),
        (b'{"a": "caf\xe9"}', "UTF-8"),
        (b'{"a": ' + b"[" * 50_000, "nested too deeply"),
        (b'{"a": ' + b"9" * 5000 + b"}", "too long a number"),
        (b'{"a": "' + b"x" * 10**5 + b'"}', "longer than 100,000"),
    ],
    ids=lambda value: repr(value[:12]),
)
@pytest.mark.parametrize("place", [0, 3], ids=["first", "last"])
def test_a_bad_line_spoils_no_other(scan, line, words, place):
    lines = [text.encode() for text in LINES]
    lines.insert(place, line)
    rows = scan(b"\n".join(lines))
    assert [row.line for row in rows] == [1, 2, 3, 4]
    assert words in rows.pop(place).problem
    assert [row.value for row in rows] == ROWS


@pytest.mark.parametrize("name", ["indented array", "indented objects"])
def test_a_bad_object_on_many_lines_is_refused_with_its_position(scan, name):
    text = SAVED[name].replace(b"1.5", b"1.5x")
    before = text[: text.index(b"x")].split(b"\n")
    with pytest.raises(TokenmillError, match=f"line {len(before)}, column {len(before[-1]) + 1}"):
        scan(text)


def test_the_text_is_read_only_as_far_as_it_is_needed():
    pieces = iter(['{"a": 1}\n', "{broken}\n"] * 1000)
    rows = RowScanner("rows", pieces, 100).rows()
    assert [type(next(rows)) for _ in range(4)] == [JsonRow, BrokenRow] * 2
    assert len(list(pieces)) > 1990


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"key": 1}, {"key": "a"b"}, {"key": 3}]', "line 1, column 25.*would lose other rows"),
        ('{"key": 1}\n{"key": "a"b"}{"key": 3}\n', "line 2: .*would lose other rows"),
        ('[{\n "key":,\n1\n}, {\n "key": 2\n}]', "line 1: .*would lose other rows"),
        ('{"rows": [{"key": 1}, {"key": 2}]}', "more than one key"),
        ('{"key": 1, "a": 0, "key": 2, "a": 0}', "more than one key"),
        ('[{"key": 1},\n{"key": 2},\n', "line 3: the file ends before its array is closed"),
        ('[{"key": 1},\n{"key": 2', "line 2: it is not valid JSON .*line 2, column 10"),
        ('[\n{"key": 1},\n{"key": x},\n{"key": 3}\n]', "line 3, column 9"),
        ('[\n{"key": 1},\nnull,\n{"key": 3}\n]', "line 3: it is not a JSON object"),
        ('{"key": 1}{"k{"key": 3}', "line 1: .*would lose other rows"),
    ],
)
def test_a_file_is_refused_where_reading_on_would_lose_rows(scan, text, words):
    with pytest.raises(TokenmillError, match=words):
        scan(text.encode(), id_key="key")


@pytest.mark.parametrize(
    "lines",
    [
        ['{"key": 2, "text": "what does key mean in "this"?"}'],
        ['"{""key"": 2}"', '"{""key"": 3}"'],
        ['{"key": 2, "te', '"key": 3}'],
    ],
)
def test_broken_lines_that_hide_no_row_are_skipped(scan, lines):
    rows = scan("\n".join(['{"key": 1}', *lines, '{"key": 4}']).encode(), id_key="key")
    assert [isinstance(row, BrokenRow) for row in rows] == [False, *[True] * len(lines), False]


def test_a_row_may_mention_its_id_key(scan):
    row = {"key": 1, "body": {"key": "the key"}}
    assert [found.value for found in scan(json.dumps(row).encode(), id_key="key")] == [row]


@pytest.mark.parametrize(
    "filler", [" ", "x", "{broken}" + " " * 1000 + "\n", '{"a": "' + "x" * 9000]
)
def test_memory_does_not_grow_with_the_file(filler):
    piece = filler * (20_000 // len(filler))
    tracemalloc.start()
    for _ in RowScanner("rows", (piece for _ in range(60)), 10**4).rows():
        pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 400_000


LAYOUTS = [  # What opens the file, parts its rows and closes it; and the rows' indent.
    ("", "\n", "\n", None),
    ("", "", "", None),
    ("[", ", ", "]", None),
    ("[\n", ",\n", "\n]\n", None),
    ("", "\n", "\n", 2),
    ("[", ", ", "]", 2),
]
JUNK = ['"', "\\", "{", "}", "[", "]", ",", ":", "\n", " ", "\0", "\udcff", "é", "null", "1e999"]


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 3:
        return [None, rng.random(), "".join(rng.choices(JUNK[:11], k=rng.randrange(5)))][kind]
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 3 else dict(zip("ab", values, strict=False))


def outcome(text, size):
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    try:
        return list(RowScanner("rows", pieces, 10**4, id_key="key").rows())
    except TokenmillError as error:
        return str(error)


@pytest.mark.fuzz
def test_every_row_of_a_damaged_file_is_accounted_for_or_the_file_is_refused():
    num_refused = num_read = 0
    for seed in range(examples(1000)):
        rng = random.Random(seed)
        opening, separator, closing, indent = layout = rng.choice(LAYOUTS)
        rows = [{"key": number, "body": random_value(rng)} for number in range(rng.randint(3, 5))]
        texts = [json.dumps(row, indent=indent) for row in rows]
        clean = outcome(opening + separator.join(texts) + closing, rng.randint(1, 50))
        assert [row.value for row in clean] == rows, seed

        victim = rng.randrange(len(rows))
        cut = rng.randrange(len(texts[victim]))
        junk = "".join(rng.choices(JUNK, k=rng.randrange(3)))
        if not separator:  # A line break would make it JSON Lines, with a broken last line.
            junk = junk.replace("\n", "")
        texts[victim] = texts[victim][:cut] + junk + texts[victim][cut + rng.choice([0, 1, 999]) :]
        text = opening + separator.join(texts) + closing
        found = outcome(text, rng.randint(1, 50))
        assert found == outcome(text, len(text)), seed
        if isinstance(found, str):
            assert found.startswith("rows, line "), seed
            # JSON Lines is refused only if the damage opens an array or splits a line.
            assert layout != LAYOUTS[0] or "array is" in found or "\n" in junk, seed
            num_refused += 1
            continue
        values = [row.value for row in found if isinstance(row, JsonRow)]
        missing = [row for row in rows if row not in values and row is not rows[victim]]
        assert missing == [], (seed, text)
        assert len(found) >= text.count('"key"'), (seed, text)
        assert not opening or BrokenRow not in map(type, found), (seed, text)
        num_read += 1
    assert num_refused and num_read
