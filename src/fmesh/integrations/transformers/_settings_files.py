"""Replaces the small files beside a model's weights, so that one save's weights never meet another's config."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from fmesh.integrations.transformers._folders import ADAPTER_WEIGHTS


class SettingsFiles:
    """Call `set_old_aside` before the weights are written, and then `write`, or `put_old_back` after a failure.

    A file whose contents stay the same is never touched. After a kill, one that differs lies under a second name.
    """

    def __init__(self, folder: Path, contents: Mapping[str, bytes]) -> None:
        self._folder, self._contents = folder, {folder / name: content for name, content in contents.items()}
        self._set_aside: list[Path] = []
        self._old_weights: object = None

    def set_old_aside(self) -> None:
        for file, content in self._contents.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.exists() and file.read_bytes() != content:
                self._old_weights = self._weights_now()
                file.replace(_aside(file))
                self._set_aside.append(file)

    def put_old_back(self) -> None:
        """Does nothing if the failure came only after the new weights were in place."""
        if self._set_aside and self._weights_now() == self._old_weights:
            for file in self._set_aside:
                _aside(file).replace(file)

    def write(self) -> None:
        # Loaders look for the config, so it comes last.
        for file in sorted(self._contents, key=lambda file: file.name == CONFIG_NAME):
            if not file.exists():
                with (draft := file.with_name(f".{file.name}.fmesh-draft")).open("wb") as output:
                    output.write(self._contents[file])
                    output.flush()
                    os.fsync(output.fileno())
                if _aside(file).exists():
                    shutil.copymode(_aside(file), draft)
                draft.replace(file)
            _aside(file).unlink(missing_ok=True)

    def _weights_now(self) -> object:
        """Returns a value that changes when the file at which a loader starts is replaced."""
        for name in (ADAPTER_WEIGHTS, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
            if (file := self._folder / name).exists():
                return name, file.stat().st_ino, file.stat().st_mtime_ns
        return None


def _aside(file: Path) -> Path:
    return file.with_name(f"{file.name}.replaced")
