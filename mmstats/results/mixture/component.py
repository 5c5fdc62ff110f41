"""One component of a mixture, as a model of its own."""

from dataclasses import replace
from typing import Any, NoReturn

from mmstats.display.blocks import Paragraph
from mmstats.display.document import Summary
from mmstats.errors import UnavailableError
from mmstats.results.adapter.result import ModelResult


class ComponentResult(ModelResult):
    """A component: it predicts for rows known to belong to it, and its tests allow for uncertain membership.

    It has no rows of its own. ``nobs`` is its expected number, and ``llf`` and ``deviance`` weight each row
    by its responsibility.
    """

    kind = "component"

    @property
    def warnings(self) -> list[str]:
        """Trouble belongs to the whole mixture: see its ``warnings``."""
        return []

    def summary(self, alpha: float | None = None, *, title: str | None = None, **unsupported: Any) -> Summary:
        about = (
            f"About {self.nobs:,} rows belong to this component of {self.design.formula}. The standard "
            "errors allow for their uncertain membership, but take the number of components as given."
        )
        whole = super().summary(alpha, title=title or "Component of a mixture", **unsupported)
        return replace(whole, blocks=[Paragraph(about), *whole.tables])

    summary2 = summary

    def _training(self, what: str) -> NoReturn:
        raise UnavailableError(
            f"{what} needs a model's own rows, and a mixture's components share theirs. Pass new rows, "
            "or use the mixture's augment() and responsibilities."
        )
