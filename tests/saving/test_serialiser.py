from dataclasses import asdict, dataclass

from mmstats.saving.serialiser import read_record, write_record


@dataclass
class Written:
    llf: float
    log_evidence: float
    passes: int
    columns: tuple[int, ...] = ()


@dataclass
class Reordered:
    columns: tuple[int, ...]
    passes: int
    log_evidence: float
    llf: float


def test_fields_go_by_name_and_not_by_position():
    record = Written(llf=-10.5, log_evidence=-14.25, passes=3, columns=(2, 0))
    saved = write_record(record)
    assert saved == {"llf": -10.5, "log_evidence": -14.25, "passes": 3, "columns": [2, 0]}
    assert asdict(read_record(saved, Reordered)) == asdict(record)
    assert read_record(dict(reversed(saved.items())), Written) == record
