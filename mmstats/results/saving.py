"""A placeholder until results are written in format 2."""

from typing import Any

from mmstats.files import FilePath


def write(result: Any, path: FilePath) -> None:
    raise NotImplementedError


def read(path: FilePath, results: Any, functions: Any) -> Any:
    raise NotImplementedError
