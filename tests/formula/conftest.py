from tests.design.conftest import frame  # noqa: F401
