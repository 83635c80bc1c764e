import pytest

from tokenmill.utils.textfile import TextFileError, read_text

TEXT = '{"prompt": "é 猫 🦉 \u2028 \x85"}\n\nlast\n'


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [(encoding, "\ufeff") for encoding in ("utf-32-le", "utf-32-be")]
    + [(name, mark) for name in ("utf-8", "utf-16-le", "utf-16-be") for mark in ("", "\ufeff")],
)
def test_every_way_of_saving_reads_alike(tmp_path, encoding, mark, line_end):
    (tmp_path / "file").write_text(mark + TEXT, encoding, newline=line_end)
    assert read_text(tmp_path / "file") == TEXT


def test_an_empty_file_is_empty_text(tmp_path):
    (tmp_path / "file").touch()
    assert read_text(tmp_path / "file") == ""


def test_another_encoding_is_not_guessed_at(tmp_path):
    (tmp_path / "file").write_text("one\ntwo\ncafé\n", "cp1252", newline="\r\n")
    with pytest.raises(TextFileError, match="file, line 3: this is not UTF-8"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_what_cannot_be_opened_is_named(tmp_path, name, cause):
    with pytest.raises(TextFileError, match=f"Cannot read {tmp_path / name}: {cause}"):
        read_text(tmp_path / name)


def test_the_limit_is_inclusive(tmp_path):
    (tmp_path / "file").write_text("four")
    assert read_text(tmp_path / "file", max_bytes=4) == "four"
    with pytest.raises(TextFileError, match="limit of 3 bytes"):
        read_text(tmp_path / "file", max_bytes=3)
