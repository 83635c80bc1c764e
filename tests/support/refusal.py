"""The check that every test of a bad model shares."""

from contextlib import contextmanager

import pytest

from tokenmill.exceptions import ModelLoadError


@contextmanager
def refused(*causes):
    """The block must raise a ModelLoadError of one short, printable line that has each cause."""
    with pytest.raises(ModelLoadError) as caught:
        yield
    message = str(caught.value)
    assert message.isprintable() and len(message) < 800, message
    for cause in causes:
        assert cause in message
