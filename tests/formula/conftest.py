from tests.encoding.conftest import frame  # noqa: F401
