"""Content digests of model and LoRA adapter files."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from .errors import SetupError
from .keys import compute_digest
from .log import log

_WEIGHT_FILE_SUFFIXES = {".safetensors", ".bin", ".pt", ".gguf"}
_MAX_ADAPTER_COUNT = 4096


def compute_weights_digest(model: str, revision: str | None = None) -> str:
    """Hashes model: a directory, a file or a name in the hub cache. The digest excludes the directory."""
    return _hash_files(_find_weight_files(model, revision))


class AdapterDigestCache:
    """An LRU cache of the digests of LoRA adapters."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[list[tuple[Path, int, int]], str]] = {}

    def get_digest(self, adapter_id: int, path: str) -> str | None:
        """Returns None if the weights that the workers have loaded for adapter_id cannot be determined."""
        try:
            files = _find_weight_files(path, None)
            files += sorted({file.with_name("adapter_config.json") for file in files})
            file_stats = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            entry = self._entries.pop((adapter_id, path), None)
            initial_file_stats, content_digest = entry or (file_stats, _hash_files(files))
        except (OSError, ValueError) as error:
            log.debug("The adapter %s bypasses the store: %s", path, error)
            return None
        self._entries[adapter_id, path] = initial_file_stats, content_digest
        if len(self._entries) > _MAX_ADAPTER_COUNT:
            del self._entries[next(iter(self._entries))]  # the least recently used
        # If the files have changed under one id, a worker may have loaded either version.
        return content_digest if file_stats == initial_file_stats else None


def _find_weight_files(model: str, revision: str | None) -> list[Path]:
    path = Path(model).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        path = _find_snapshot_directory(model, revision)
    files = sorted(file for file in path.glob("*") if file.suffix in _WEIGHT_FILE_SUFFIXES)
    if not files:
        raise SetupError(f"{model} has no weight files to hash")
    return files


def _find_snapshot_directory(model: str, revision: str | None) -> Path:
    from huggingface_hub import ResolvedRevision, try_to_load_from_cache  # a dependency of vLLM

    if isinstance(revision, ResolvedRevision):
        revision = revision.resolved  # the commit that vLLM loaded, even if the branch has moved since
    for name in "config.json", "params.json", "adapter_config.json":
        if isinstance(cached_path := try_to_load_from_cache(model, name, revision=revision), str):
            return Path(cached_path).parent
    raise SetupError(f"cannot find the files of {model} to hash: serve it from a directory")


def _hash_files(files: Iterable[Path]) -> str:
    with ThreadPoolExecutor(8) as executor:
        return compute_digest(*executor.map(_hash_file, files)).hex()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.name} {hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()}"
