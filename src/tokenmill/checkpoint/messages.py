"""Parts of error messages that several readers share."""

from pathlib import Path

from tokenmill.exceptions import ModelLoadError

LFS_POINTER_START = "version https://git-lfs"
_MAX_QUOTED_LENGTH = 120


def quoted(value: object) -> str:
    """A value from a model's files, fit to show within one line."""
    text = repr(value)
    return text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "..."


def lfs_pointer_error(path: Path) -> ModelLoadError:
    return ModelLoadError(
        f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
    )


def unreadable_error(path: Path, error: OSError) -> ModelLoadError:
    return ModelLoadError(f"Cannot read {path}: {error.strerror}.")


def cut_short_error(path: Path, size: int, needed: int) -> ModelLoadError:
    # In the Hub's cache the path is a link, and deleting a link would leave the bad file.
    return ModelLoadError(
        f"{path} is cut short: it has {size:,} bytes and needs at least {needed:,}. "
        f"Delete {path.resolve()} and download it again."
    )
