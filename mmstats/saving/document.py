"""A record as a JSON file, and back. docs/format.md describes the format."""

import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

from mmstats._version import __version__
from mmstats.encoding.values import expect
from mmstats.errors import MMStatsWarning, ModelFileError, OptionError
from mmstats.files import FilePath, accessing, replacing
from mmstats.records.record import Record
from mmstats.saving.compaction import compacted
from mmstats.saving.format1 import migrate
from mmstats.saving.inference import read_inference, write_inference
from mmstats.saving.model import read_scoring, write_scoring
from mmstats.saving.privacy import exposed_rows, withhold

FORMAT = "mmstats-model"
VERSION = 2


def write_model(kind: str, record: Record, path: FilePath) -> None:
    """Write a complete record, less what would give rows away, with the format's version and a checksum."""
    if exposed := exposed_rows(record):
        warnings.warn(exposed, MMStatsWarning, stacklevel=3)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mmstats {__version__}",
        "kind": kind,
        "model": write_scoring(record.scoring),
        "inference": write_inference(compacted(withhold(record))),
    }
    text = _compact(document | {"sha256": checksum(document)})
    with replacing(path, "model file") as file:
        file.write(f"{text}\n".encode("ascii"))


def read_model(
    path: FilePath, kinds: Mapping[str, type[Record]], functions: Mapping[str, Any] | None
) -> tuple[str, Any]:
    """The kind of the saved model, which must be one of these, and its record."""
    if not isinstance(functions, Mapping | None):
        raise OptionError(
            "functions must be a dict from each function's name in the formula to the function."
        )
    with accessing(path, "model file", "read") as source:
        content = source.read_bytes()
    subject = f"The model file {os.fspath(path)!r}"
    try:
        document = json.loads(content)
        _check_envelope(document, subject)
        if (kind := document["kind"]) not in kinds:
            raise ModelFileError(
                f"{subject} is of the kind {kind!r:.40}, not {' or '.join(map(repr, kinds))}. "
                "Use mmstats.load, in the release that wrote it or a later one."
            )
        if document["version"] == 1:
            document = migrate(document)
        return kind, read_inference(
            document["inference"], kinds[kind], read_scoring(document["model"], functions or {})
        )
    except ModelFileError:
        raise
    except Exception as error:
        # Whatever goes wrong with parts that do not fit together, the cause is the file.
        raise ModelFileError(
            f"{subject} is damaged or incomplete ({type(error).__name__}: {error!s:.200}). "
            "Save the model again."
        ) from error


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
