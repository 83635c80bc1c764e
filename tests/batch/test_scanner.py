"""Files as people save them, read in pieces of any size."""

import json

import pytest

from tokenmill.batch.scanner import BadRow, Row, Scanner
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
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\t\n")).encode(),
    "commas": CLEAN.replace("\n", ",\n").encode(),
    "no line ends": "".join(LINES).encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.fixture(params=[1, 7, 10**6], ids="pieces of {}".format)
def scan(request, tmp_path):
    def scan(data, limit=10**5):
        path = tmp_path / "rows"
        path.write_bytes(data)
        return list(Scanner(read_pieces(path, request.param), limit).rows())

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
def test_a_bad_object_on_many_lines_is_one_bad_row(scan, name):
    bad, *others = scan(SAVED[name].replace(b"1.5", b"1,5"))
    assert isinstance(bad, BadRow) and [row.value for row in others] == ROWS[1:]


def test_the_text_is_read_only_as_far_as_it_is_needed():
    pieces = iter(['{"a": 1}\n', "{broken}\n"] * 1000)
    rows = Scanner(pieces, 100).rows()
    assert [type(next(rows)) for _ in range(4)] == [Row, BadRow] * 2
    assert len(list(pieces)) > 1990
