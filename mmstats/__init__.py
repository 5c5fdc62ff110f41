"""Do my segments need their own models, which can share one, and which features matter?"""

import lazy_loader

# Each name of __init__.pyi is imported when it is first used, so that the command line starts at once.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# scikit-learn is optional, so neither help() nor a star import may load it.
__all__ = [name for name in _names if name not in ("errors", "sklearn")]


def __dir__() -> list[str]:
    return list(__all__)
