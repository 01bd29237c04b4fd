"""Marks under the scrubber of Generated data."""

from bisect import bisect_left

from markupsafe import Markup

from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.schema import WeightChange


def build_change_marks(
    changes: list[tuple[WeightChange, str]], steps: list[int], translate: Translator
) -> Markup:
    """A mark for each weight change. The slider spaces `steps` evenly, whatever their values."""
    last_index = len(steps) - 1
    marks = (
        Markup('<i style="left:{:.1%}" title="{}">◆</i>').format(
            min(bisect_left(steps, change.step), last_index) / last_index, label
        )
        for change, label in changes
    )
    legend = "; ".join(
        translate("data.change_at", change=label, step=change.step) for change, label in changes
    )
    return html.build_container(
        "panel", html.build_container("marks", *marks), html.build_container("note", f"◆ {legend}")
    )
