import ast
from collections import defaultdict
from pathlib import Path

import mmstats


def test_no_two_classes_share_a_name():
    package, homes = Path(mmstats.__file__).parent, defaultdict(list)
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(package)))
    assert homes["Options"] == ["options.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
