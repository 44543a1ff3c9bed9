"""Finds damage in stored files: by their checksums, or by their structure if release 0.1.0 wrote them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from ablate.digests import checksum
from ablate.records import files


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {str(path.relative_to(folder)): checksum(path) for path in sorted(paths) if path.is_file()}


def seal(folder: Path, name: str, **content: str) -> None:
    """Write the checksums of all the other files in `folder` to its file `name`."""
    others = (path for path in folder.rglob("*") if path != folder / name)
    files.write_json(folder / name, {**content, "checksums": checksums(folder, others)})


def mismatch(folder: Path, expected: Mapping[str, str]) -> str | None:
    for name, digest in expected.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != digest:
            return f"{name} does not match its checksum"
    return None


def damage_in(folder: Path, seal_name: str) -> str | None:
    """What is wrong with a folder of tensors, if anything."""
    try:
        expected = (files.read_json(folder / seal_name) or {}).get("checksums")
    except files.DamagedError:
        return f"{seal_name} cannot be read"
    if expected is not None:
        return mismatch(folder, expected)
    from safetensors import SafetensorError, safe_open

    if not (tensor_files := sorted(folder.rglob("*.safetensors"))):
        return "its tensors are missing"
    for path in tensor_files:
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError:
            return f"{path.relative_to(folder)} is cut off or has a damaged header"
    return None


def missing_steps(metrics: Path, last_step: int | None) -> str | None:
    """What is wrong with a metrics.jsonl that should have one line for each step from 0."""
    steps = _steps(metrics, checksum(metrics)) if metrics.is_file() else []
    if steps is None:
        return f"{metrics.name} has a line that cannot be read"
    is_whole = steps == list(range(len(steps) if last_step is None else last_step + 1))
    return None if is_whole else f"{metrics.name} does not have one line for each step"


@lru_cache(maxsize=2**16)
def _steps(metrics: Path, file_checksum: str) -> list[int] | None:
    try:
        return [row.get("step", -1) for row in files.read_lines(metrics)]
    except files.DamagedError:
        return None
