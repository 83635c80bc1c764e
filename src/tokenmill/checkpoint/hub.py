"""Requests to the Hugging Face Hub. Importing this is slow: do so only when a file is missing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi, errors

from tokenmill.checkpoint.hub_cache import COMMIT
from tokenmill.exceptions import ModelLoadError
from tokenmill.version import __version__

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_SECONDS = 15
_SIGN_IN = "run `hf auth login`, set HF_TOKEN or pass --hf-token"


@dataclass(frozen=True)
class HubClient:
    name: str
    cache_folder: Path
    token: str | bool | None = field(repr=False)

    def list_files(self, revision: str) -> tuple[str, dict[str, int]]:
        """The commit that a revision means, and the size of each of its files."""
        with self._api(revision) as api:
            return self._list(api, revision)

    def download(self, commit: str, files: Sequence[str]) -> None:
        # Asking first also fails at once with no network, where a download would retry for long.
        with self._api(commit, wanted=files[0]) as api:
            _, sizes = self._list(api, commit)
        megabytes = sum(sizes.get(file, 0) for file in files) / 1e6
        logger.info("Downloading %s (%.0f MB): %s", self.name, megabytes, ", ".join(files))
        for file in files:
            with self._api(commit, wanted=file) as api:
                api.hf_hub_download(self.name, file, revision=commit, cache_dir=self.cache_folder)

    def _list(self, api: HfApi, revision: str) -> tuple[str, dict[str, int]]:
        info = api.model_info(
            self.name, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
        )
        if info.sha is None or not COMMIT.fullmatch(info.sha):
            raise ValueError("its answer names no commit")
        return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or ()}

    @contextmanager
    def _api(self, revision: str, wanted: str = "all of it") -> Iterator[HfApi]:
        try:
            yield HfApi(token=self.token, library_name="tokenmill", library_version=__version__)
        except Exception as error:  # The HTTP library, and so its errors, vary with the version.
            raise ModelLoadError(self._explain(error, revision, wanted)) from error

    def _explain(self, error: BaseException, revision: str, wanted: str) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        uncached = f"{self.name} is not a folder, and {self.cache_folder} does not have {wanted}"
        match error:
            case errors.GatedRepoError():
                return (
                    f"{self.name} is gated. Accept its terms at "
                    f"https://huggingface.co/{self.name}, then {_SIGN_IN}."
                )
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{self.name} is neither a folder nor a model on the Hugging Face Hub. "
                    f"Check the spelling; if the model is private, {_SIGN_IN}."
                )
            case errors.RevisionNotFoundError():
                return f"{self.name} has no revision {revision} on the Hugging Face Hub."
            case errors.HfHubHTTPError(response=response):
                status = response.status_code
                advice = f"Check the spelling, or {_SIGN_IN}"
                return (
                    f"The Hugging Face Hub answered {status} {response.reason_phrase} for "
                    f"{self.name}. {advice if status in (401, 403, 404) else 'Try again later'}."
                )
            case errors.OfflineModeIsEnabled():
                return f"{uncached}. HF_HUB_OFFLINE forbids a download."
            case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError):
                return f"Cannot store {self.name} in {self.cache_folder}: {reason}."
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        return f"{uncached}. The request to the Hugging Face Hub failed: {reason}."
