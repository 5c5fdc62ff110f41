"""A result's record as a JSON file, and back. docs/saving.md describes the format."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_type_hints

import numpy as np

from mmstats._version import __version__
from mmstats.encoding import Design
from mmstats.encoding.records import Reader, Writer, expect, reading
from mmstats.errors import ModelFileError, OptionError
from mmstats.files import FilePath, accessing, check_writable, replacing
from mmstats.results.context import Context
from mmstats.results.shapes import ShapeChecker
from mmstats.single import ModelFit

FORMAT = "mmstats-model"
# Raise it whenever a record's fields change, and make `read` bring each older document up to date.
VERSION = 1
# With more columns than this, square matrices that only diagnostics read are left out.
_MOST_COLUMNS_KEPT_IN_FULL = 500


def write(result: Any, path: FilePath) -> None:
    """Write the result's completed record, in an envelope with the format's version and a checksum."""
    check_writable(path, "model file")
    record = result.complete()
    document = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mmstats {__version__}",
        "kind": kind_of(type(result)),
        "formula": record.context.design.formula,
        "record": Writer(_prepared).write(record, type(record)),
    }
    text = _compact(document | {"sha256": checksum(document)})
    with replacing(path, "model file") as file:
        file.write(f"{text}\n".encode("ascii"))


def read(path: FilePath, results: Sequence[type], functions: Mapping[str, Any] | None) -> Any:
    """The saved model, as one of these classes of result."""
    if not isinstance(functions, Mapping | None):
        raise OptionError(
            "functions must be a dict from each function's name in the formula to the function."
        )
    with accessing(path, "model file", "read") as source:
        content = source.read_bytes()
    subject = f"The model file {os.fspath(path)!r}"
    with reading(subject):
        document = json.loads(content)
        _check_envelope(document, subject)
        kinds = {kind_of(result): result for result in results}
        if document["kind"] not in kinds:
            raise ModelFileError(
                f"{subject} is of the kind {document['kind']!r:.40}, not {' or '.join(map(repr, kinds))}. "
                "Use mmstats.load, in the release that wrote it or a later one."
            )
        result = kinds[document["kind"]]
        reader = Reader(ShapeChecker(), {Design: partial(Design.from_dict, functions=functions)})
        record = reader.read(document["record"], record_type(result))
        expect(document["formula"] == record.context.design.formula, "one formula")
        return result(record)


def record_type(result: Any) -> type:
    """The class of a result's record."""
    return get_type_hints(result.__init__)["record"]


def kind_of(result: type) -> str:
    """What a file calls this class of result."""
    return result.__name__.removesuffix("Result").lower()


def checksum(document: Mapping[str, Any]) -> str:
    """A digest of the values, so that indenting the file or sorting its keys does no harm."""
    values = {name: value for name, value in document.items() if name != "sha256"}
    return hashlib.sha256(_compact(values, sort_keys=True).encode()).hexdigest()


def _compact(document: Any, sort_keys: bool = False) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"), sort_keys=sort_keys)


def _check_envelope(document: Any, subject: str) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelFileError(f"{subject} is not a saved mmstats model. Write one with result.save(path).")
    version = document["version"]
    expect(type(version) is int and version >= 1, "a format version")
    if version > VERSION:
        raise ModelFileError(
            f"{subject} has the newer format version {version}, and mmstats {__version__} reads up to "
            f"version {VERSION}. Upgrade mmstats."
        )
    if document["sha256"] != checksum(document):
        raise ModelFileError(
            f"{subject} was altered or damaged after it was saved: its checksum is wrong. "
            "Save the model again."
        )


def _prepared(record: Any) -> Any:
    if isinstance(record, Design):
        return record.to_dict()
    if isinstance(record, ModelFit) and len(record.coefs) > _MOST_COLUMNS_KEPT_IN_FULL:
        return replace(record, leverage=np.empty((0, 0)))
    if isinstance(record, Context):
        cov = record.moments.cov
        # With more columns than rows, the covariance would also say much about single rows.
        if len(cov) > min(_MOST_COLUMNS_KEPT_IN_FULL, record.totals.count.sum()):
            variances = np.where(np.eye(len(cov), dtype=bool), cov, np.nan)
            return replace(record, moments=replace(record.moments, cov=variances))
    return record
