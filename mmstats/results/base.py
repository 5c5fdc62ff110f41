"""What every result can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.display.document import Summary
from mmstats.encoding import Design, Encoded, Sample, as_frame, is_dask_frame
from mmstats.encoding.arguments import ARRAY
from mmstats.errors import OptionError
from mmstats.options import Options
from mmstats.results import plotting, saving
from mmstats.results.context import Context, Training, encode_sample, needs_rows
from mmstats.results.lazy import predict_partitions
from mmstats.results.prediction import Band, Prediction


class Result(ABC):
    """What every fit gives: a record and, unless they were left behind, the rows that it was fitted on."""

    record: Any
    training: Training | None
    plot_kinds: ClassVar[tuple[str, ...]] = (
        "coefficients",
        "relevance",
        "calibration",
        "roc",
        "lift",
        "residuals",
    )
    _reads_groups: ClassVar[bool] = False

    @property
    def context(self) -> Context:
        return self.record.context

    @property
    def design(self) -> Design:
        """The formula, with the levels and transforms that it learned."""
        return self.context.design

    @property
    def options(self) -> Options:
        """The options that `fit` was given."""
        return self.context.options

    @property
    @abstractmethod
    def warnings(self) -> list[str]:
        """The trouble that the fit met, in sentences."""

    @abstractmethod
    def complete(self) -> Any:
        """The record, with everything that the summary needs of the rows filled in."""

    @abstractmethod
    def summary(self, alpha: float | None = None) -> Summary:
        """A report in the manner of R. It prints as text, and has as_html, as_latex and as_markdown."""

    @abstractmethod
    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each coefficient."""

    @abstractmethod
    def glance(self) -> pd.DataFrame:
        """One row that describes the whole fit."""

    @abstractmethod
    def _predictor(self, encoded: Encoded) -> Floats:
        """Each row's linear predictor, without its offset."""

    @abstractmethod
    def _band(self, encoded: Encoded) -> Band:
        """The unpruned linear predictor, without the offset, and its uncertainty."""

    def predict(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        which: str = "mean",
    ) -> pd.Series:
        """The expected response of each row of ``new``, in order; of the rows used, if ``new`` is left out.

        A row with a missing value gets NaN. A group that the fit never saw is an error, gets the coefficients
        common to all groups (``unseen="pooled"``), or gets NaN (``unseen="nan"``, as does an unseen level).
        An offset, exposure or group that was a column at the fit is read from ``new``, unless it is passed.
        ``which="linear"`` gives the linear predictor. A Dask frame gives a lazy Dask Series.
        """
        if which not in ("mean", "linear"):
            raise OptionError(f"which must be 'mean' or 'linear', not {which!r}.")
        if is_dask_frame(new):
            rowless = type(self)(self.record)  # type: ignore[call-arg]
            given = {"offset": offset, "exposure": exposure, "groups": groups}
            return predict_partitions(
                partial(rowless.predict, unseen=unseen, which=which), self.design, new, given
            )
        encoded = self._encode(new, unseen=unseen, offset=offset, exposure=exposure, groups=groups)
        eta = self._eta(encoded)
        return pd.Series(eta if which == "linear" else self.context.family.mean(eta), encoded.index)

    def get_prediction(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
    ) -> Prediction:
        """Like `predict`, with intervals: call ``summary_frame()`` or ``conf_int()`` on what comes back."""
        encoded = self._encode(new, unseen=unseen, offset=offset, exposure=exposure, groups=groups)
        band = self._band(encoded)
        centre = np.where(encoded.complete, band.centre + self.context.basis.base + encoded.offset, np.nan)
        band = band._replace(centre=centre, se=np.where(encoded.complete, band.se, np.nan))
        return Prediction(
            self.context.family, encoded.index, self._eta(encoded), band, self._var_weights(new, encoded)
        )

    def augment(self, new: Any = None, unseen: str = "error", **given: Any) -> pd.DataFrame:
        """The rows used, or ``new``, with ``.fitted``, with ``.resid`` where the response is there, and with
        ``.model`` where there are several. ``given`` is passed on as to `predict`."""
        if new is None:
            sample, rows = self._sample("augment() without new rows"), self._own_rows()
            frame = sample.frame.iloc[sample.kept if rows is None else sample.kept[rows]]
            encoded = encode_sample(sample, rows)
        else:
            frame = as_frame(new)
            roles = self.design.roles
            weights = {roles[role] for role in ("freq_weights", "var_weights") if role in roles} - {ARRAY}
            response = self._has_response(frame) and weights <= set(frame.columns)
            encoded = self._encode(frame, unseen=unseen, response=response, **given)
        added: dict[str, Any] = {".fitted": self.context.family.mean(self._eta(encoded))}
        if encoded.y is not None:
            added[".resid"] = encoded.y - added[".fitted"]
        return frame.assign(**added, **self._row_labels(encoded))

    def save(self, path: saving.FilePath) -> None:
        """Write the model to a JSON file, without its rows. `mmstats.load` reads it."""
        saving.write(self, path)

    @classmethod
    def load(cls, path: saving.FilePath, functions: Mapping[str, Any] | None = None) -> Any:
        """Like `mmstats.load`, for a file that must hold this kind of result."""
        return saving.read(path, [cls], functions)

    def __getstate__(self) -> dict[str, Any]:
        # What was cached can be computed again, and may be large or, like statsmodels' models, copy badly.
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw one of `plot_kinds`, by default the first, and return its matplotlib axes.

        docs/plots.md lists the options of each kind.
        """
        return plotting.draw(self, kind, ax=ax, **options)

    def remove_data(self) -> None:
        """Let go of the training rows. The result still predicts, tests and prints."""
        # Dropping every attribute also drops the cached ones, some of which hold rows.
        self.__dict__ = type(self)(self.complete()).__dict__  # type: ignore[call-arg]

    @staticmethod
    def _refuse_summary_alpha(alpha: float | None) -> None:
        if alpha is not None:
            raise OptionError(
                "The summary of several models shows no intervals, so it takes no alpha. Use tidy(alpha) or "
                "models['M1'].summary(alpha). The level of the tests is set by fit(..., alpha=...)."
            )

    def _has_response(self, frame: pd.DataFrame) -> bool:
        return all(name in frame.columns for part in self.design.outcome.parts for name in part.columns)

    def _row_labels(self, encoded: Encoded) -> dict[str, Any]:
        """Further columns for `augment`."""
        return {}

    def _own_rows(self) -> Ints | None:
        """This result's positions among the rows used, or None for all of them."""
        return None

    def _sample(self, what: str) -> Sample:
        if self.training is None or self.training.sample is None:
            raise needs_rows(what)
        return self.training.sample

    def _encode(self, new: Any, **given: Any) -> Encoded:
        if new is not None:
            if given.get("groups") is not None and not self._reads_groups:
                raise OptionError("groups was passed, but this is one model for all rows. Leave it out.")
            return self.design.encode(new, with_groups=self._reads_groups, **given)
        if any(given.get(name) is not None for name in ("offset", "exposure", "groups")):
            raise OptionError("offset, exposure and groups describe new rows. Pass those rows too.")
        return encode_sample(self._sample("Predicting without new rows"), self._own_rows())

    def _var_weights(self, new: Any, encoded: Encoded) -> Floats | None:
        """What a new value's variance is divided by, or None if it has no interval."""
        if not self.context.family.is_linear:
            return None
        if "var_weights" not in self.design.roles:
            return np.ones(len(encoded.x))
        return encoded.var_weights if new is None else self.design.var_weights(new)

    def _eta(self, encoded: Encoded) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.where(encoded.complete, self._predictor(encoded) + encoded.offset, np.nan)
