"""Downloads a model's files from the Hugging Face Hub by name, or finds them in the client's cache.

Mirrors often have no tree listing, so nothing here requires one.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradice.core.extras import import_extra

# The client's HTTP library passes a timeout to poll(), which overflows at 2**31 milliseconds (httpx2 2.19).
_MAX_TIMEOUT_SECONDS = 2_000_000


class HubError(Exception):
    """A file cannot be downloaded. The message has the cause and the fix, and `__cause__` the client's error."""


class Repository:
    """One commit of a model on the hub. If the hub cannot be reached, it is the commit in the cache.

    Args:
        name: The repository's name, such as `"distilbert/distilgpt2"`.
        config_filename: A file that every model has. Its download resolves the commit.

    Attributes:
        directory: The commit's snapshot directory in the cache.
    """

    def __init__(self, name: str, config_filename: str) -> None:
        self._name, self._client = name, import_extra("huggingface_hub", "lm")
        # The package imports its submodules lazily.
        self._constants = import_extra("huggingface_hub.constants", "lm")
        self._errors = import_extra("huggingface_hub.errors", "lm")
        self._connection_error: Exception | None = None
        try:
            # The download alone would fall back to the cache without saying so.
            timeout = min(self._constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
            self._client.get_hf_file_metadata(self._client.hf_hub_url(name, config_filename), timeout=timeout)
        except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
            self._connection_error = error
            self.directory = self._find_cached_snapshot(config_filename)
            return
        if (config_path := self._download(config_filename, revision=None)) is None:
            raise HubError(f"It has no {config_filename}.")
        self.directory = config_path.parent

    def fetch_file(self, filename: str) -> Path | None:
        """Returns the file's path, or `None` if the commit lacks it, or if it is not cached while offline."""
        if (path := self.directory / filename).is_file():
            return path
        if self._connection_error or self._is_known_absent(filename):
            return None
        return self._download(filename, revision=self.directory.name)

    def check_reachable(self, filename: str) -> None:
        """Raises `HubError` if `fetch_file` returned `None` only because the hub is unreachable."""
        if self._connection_error and not self._is_known_absent(filename):
            raise self._explain_error(filename, self._connection_error) from self._connection_error

    def list_files(self, subdirectory: str) -> list[str]:
        """Lists the files in `subdirectory`, relative to the repository. It is empty if the hub has no listing."""
        if self._connection_error:
            return []
        try:
            entries = self._client.HfApi().list_repo_tree(self._name, subdirectory, revision=self.directory.name)
            return [entry.path for entry in entries]
        except Exception as error:
            if _get_status_code(error) is None:
                raise self._explain_error(subdirectory, error) from error
            return []

    def _download(self, filename: str, revision: str | None) -> Path | None:
        class DelayedProgressBar(import_extra("huggingface_hub.utils", "lm").tqdm):  # type: ignore[misc]
            """Appears only for a download that takes more than two seconds."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"delay": 2})

        try:
            with _clamp_timeouts(self._constants):
                path = self._client.hf_hub_download(
                    self._name, filename, revision=revision, tqdm_class=DelayedProgressBar
                )
        except Exception as error:
            # A mirror's 404 lacks the hub's X-Error-Code header, and the client then reports a connection error.
            if _get_status_code(error) == 404:
                return None
            raise self._explain_error(filename, error) from error
        return Path(path)

    def _is_known_absent(self, filename: str) -> bool:
        cached = self._client.try_to_load_from_cache(self._name, filename, revision=self.directory.name)
        return cached is not None and not isinstance(cached, str)  # the client's marker for a cached 404

    def _find_cached_snapshot(self, config_filename: str) -> Path:
        """Returns the snapshot of `main`, or the only snapshot of a cache that was filled at a pinned revision."""
        assert self._connection_error is not None
        if not isinstance(self._connection_error, self._errors.HFValidationError):
            if isinstance(path := self._client.try_to_load_from_cache(self._name, config_filename), str):
                return Path(path).parent
            cache_directory = Path(self._constants.HF_HUB_CACHE, "--".join(["models", *self._name.split("/")]))
            snapshots = sorted(path.parent for path in cache_directory.glob(f"snapshots/*/{config_filename}"))
            if len(snapshots) == 1:
                return snapshots[0]
            if snapshots:
                raise HubError(
                    f"The hub is unreachable, and the cache has {len(snapshots)} revisions of it but not 'main'. Pass "
                    f"the directory of one of them, such as {str(snapshots[0])!r}."
                )
        raise self._explain_error(config_filename, self._connection_error) from self._connection_error

    def _explain_error(self, filename: str, error: Exception) -> HubError:
        errors, status_code = self._errors, _get_status_code(error)
        if isinstance(error, errors.GatedRepoError):
            return HubError(
                "It is gated. Request access on its page on the hub, and then log in with `hf auth login` or set "
                "HF_TOKEN."
            )
        if isinstance(error, errors.HFValidationError) or status_code in (401, 403, 404):
            return HubError(
                f"There is no such directory, and the hub does not serve a {filename} under that name. Check the "
                "name. For a private model, log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return HubError(f"Its {filename} is not in the cache. Unset HF_HUB_OFFLINE to download it.")
        return HubError(
            f"Its {filename} is not in the cache, and the download failed. Check the connection and the free disk "
            "space, and try again."
        )


@contextlib.contextmanager
def _clamp_timeouts(constants: Any) -> Iterator[None]:
    """Lowers the client's timeouts for the block. Those from the environment override its arguments."""
    timeouts = {name: getattr(constants, name) for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")}
    vars(constants).update({name: min(seconds, _MAX_TIMEOUT_SECONDS) for name, seconds in timeouts.items()})
    try:
        yield
    finally:
        vars(constants).update(timeouts)


def _get_status_code(error: BaseException) -> int | None:
    """Returns the HTTP status of `error` or of its cause."""
    for candidate in (error, error.__cause__):
        if (response := getattr(candidate, "response", None)) is not None:
            return response.status_code
    return None
