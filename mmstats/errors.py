"""Everything that mmstats raises or warns."""


class MMStatsError(Exception):
    """The parent of every error that mmstats raises.

    >>> import mmstats
    >>> try:
    ...     mmstats.fit("y ~ z", {"x": [1, 2, 3], "y": [2, 1, 4]})
    ... except MMStatsError as error:
    ...     print(type(error).__name__)
    FormulaError
    """


class OptionError(MMStatsError, ValueError):
    """An argument has a value that makes no sense, alone or beside another."""


class FormulaError(MMStatsError, ValueError):
    """The formula cannot be parsed or evaluated."""


class DataError(MMStatsError, ValueError):
    """The data cannot be used as they stand."""


class LimitError(MMStatsError, ValueError):
    """The input is past one of the stated limits."""


class ModelFileError(MMStatsError, ValueError):
    """A saved model is damaged, too new, or asks for code to be run."""


class FileAccessError(ModelFileError, OSError):
    """A model, data or report file cannot be read or written at all."""


class UnavailableError(MMStatsError):
    """This result cannot give a true answer to the question."""


class MMStatsWarning(UserWarning):
    """The parent of every warning that mmstats gives.

    A fit warns once, and keeps the sentences in ``result.warnings``.

    >>> import warnings
    >>> import mmstats
    >>> with warnings.catch_warnings(action="ignore", category=MMStatsWarning):
    ...     result = mmstats.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [0, 0, 1, 1]})
    >>> "separated" in result.warnings[0]
    True
    """
