"""Keeps the paths that a trainer names below `--weights_dir`."""

import os
from pathlib import Path

from dsv4jax.checkpoint import safetensors


def folder_below(root: Path | None, path: str) -> Path:
    """Returns the folder at `path`, which may be relative to `root`. Raises unless all that it names is below `root`.

    Args:
        root: An absolute path without symbolic links.
        path: What the request gave.
    """
    if root is None:
        raise ValueError("the server was started without --weights_dir")
    folder = _resolve_below(root, root / path)
    if not folder.is_dir():
        raise ValueError(f"{path!r} is not a folder below --weights_dir")
    unvisited = [folder]
    seen = {folder}
    while unvisited:
        for entry in unvisited.pop().iterdir():
            target = _resolve_below(root, entry)
            if not (target.is_dir() or target.is_file()):  # reading a pipe would never end
                raise ValueError(f"{entry} is neither a file nor a folder")
            if target.is_dir() and target not in seen:
                seen.add(target)
                unvisited.append(target)
    if (folder / safetensors.INDEX).exists():
        weight_map = safetensors.read_json(folder / safetensors.INDEX).get("weight_map")
        for shard in set(map(str, weight_map.values())) if isinstance(weight_map, dict) else ():
            if shard != Path(shard).name or shard == os.pardir:
                raise ValueError(f"{folder / safetensors.INDEX} names the shard {shard!r}, which is not in its folder")
    return folder


def _resolve_below(root: Path, path: Path) -> Path:
    resolved = Path(os.path.realpath(path))
    if not resolved.is_relative_to(root):
        raise ValueError(f"{path} leads outside --weights_dir")
    return resolved
