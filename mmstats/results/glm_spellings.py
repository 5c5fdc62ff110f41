"""statsmodels' arguments for predicting and saving, which one model takes beside its own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.encoding import Encoded
from mmstats.errors import DataError, OptionError, UnavailableError
from mmstats.results.base import Result
from mmstats.results.prediction import Prediction


@dataclass(frozen=True)
class _Matrix:
    """New rows that are already columns of the design."""

    values: Any


class Spellings(Result):
    """``exog`` is ``new``, ``transform=False`` makes it a design matrix, and ``fname`` is ``path``."""

    def predict(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        exog: Any = None,
        transform: bool = True,
        **given: Any,
    ) -> pd.Series:
        """The expected response of each row of ``new`` (or ``exog``); of the rows used, if it is left out.

        ``given`` may hold ``offset``, ``exposure`` and ``which``. With ``transform=False``, the rows are a
        design matrix with the columns of ``params``.
        """
        _check_names(given, "predict", "which")
        return super().predict(_rows(new, exog, transform), unseen, **given)

    def get_prediction(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        exog: Any = None,
        transform: bool = True,
        which: str | None = None,
        row_labels: Any = None,
        **given: Any,
    ) -> Prediction:
        """Like `predict`, with intervals: call ``summary_frame()`` or ``conf_int()`` on what comes back."""
        refuse(average=given.pop("average", None) or None, agg_weights=given.pop("agg_weights", None))
        _check_names(given, "get_prediction")
        if which not in (None, "mean", "linear"):
            raise OptionError(f"which must be 'mean' or 'linear', not {which!r}.")
        found = super().get_prediction(_rows(new, exog, transform), unseen, **given)
        if row_labels is not None:
            if not hasattr(row_labels, "__len__") or len(row_labels) != len(found.index):
                raise OptionError(f"row_labels must hold a label for each of the {len(found.index):,} rows.")
            found = replace(found, index=pd.Index(list(row_labels)))
        return replace(found.linpred if which == "linear" else found, generic_names=which is not None)

    def save(self, path: Any = None, remove_data: bool = False, *, fname: Any = None) -> None:
        """Write the model to a JSON file, without its rows. `mmstats.load` reads it.

        As in statsmodels, ``remove_data=True`` also makes this result let go of its rows.
        """
        super().save(either(path=path, fname=fname))
        if remove_data:
            self.remove_data()

    def _encode(self, new: Any, **given: Any) -> Encoded:
        if not isinstance(new, _Matrix):
            return super()._encode(new, **given)
        design, roles = self.design, ("offset", "exposure")
        needed = {role for role in roles if role in design.roles} | ({"offset"} if design.offsets else set())
        if {role for role in (*roles, "groups") if given.get(role) is not None} != needed:
            wanted = " and ".join(f"{role}=" for role in sorted(needed)) or "no offset or exposure"
            raise OptionError(f"With transform=False, this model takes {wanted}, as it was fitted.")
        matrix, columns = new.values, list(design.columns)
        if isinstance(matrix, pd.DataFrame) and set(matrix.columns) == set(columns):
            matrix = matrix[columns]
        try:
            x, offset = np.array(matrix, dtype=float, ndmin=2), np.zeros(1)
            if x.shape[1:] != (len(columns),):
                raise ValueError(f"its shape is {x.shape}")
            for role in needed:
                values = np.broadcast_to(np.asarray(given[role], dtype=float), len(x))
                with np.errstate(divide="ignore", invalid="raise"):
                    offset = offset + (np.log(values) if role == "exposure" else values)
        except (TypeError, ValueError, FloatingPointError) as error:
            raise DataError(
                f"With transform=False, give a matrix of numbers with the {len(columns)} columns of params, "
                f"and any offset or exposure for each of its rows ({error})."
            ) from None
        complete = np.isfinite(x).all(axis=1) & (offset < np.inf)
        index = matrix.index if isinstance(matrix, pd.DataFrame) else pd.RangeIndex(len(x))
        return Encoded(index, np.where(complete[:, None], x, 0), complete, np.where(complete, offset, 0))

    def _var_weights(self, new: Any, encoded: Encoded) -> Any:
        return super()._var_weights(None if isinstance(new, _Matrix) else new, encoded)


def either(**spellings: Any) -> Any:
    """The value of an argument that has two names."""
    first, second = spellings.values()
    if first is not None and second is not None:
        raise OptionError(f"{' and '.join(spellings)} are the same argument. Pass only one.")
    return second if first is None else first


def refuse(**given: Any) -> None:
    """Refuse those of statsmodels' arguments that were given, and have no counterpart here."""
    for name, value in given.items():
        if value is not None:
            raise UnavailableError(
                f"statsmodels' {name}= is not supported. Leave it out, and work on the frame that tidy() or "
                "predict() gives."
            )


def _rows(new: Any, exog: Any, transform: bool) -> Any:
    rows = either(new=new, exog=exog)
    return rows if transform or rows is None else _Matrix(rows)


def _check_names(given: dict[str, Any], method: str, *further: str) -> None:
    if unknown := given.keys() - {"offset", "exposure", "groups", *further}:
        raise OptionError(f"{method} has no argument {min(unknown)!r}.")
