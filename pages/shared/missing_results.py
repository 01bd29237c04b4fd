"""What a page shows in place of results that the selected run does not have."""

from collections.abc import Callable

from dafl_core.reporting import html, run_views
from dafl_core.storage.run import ModelFile
from pages.shared.layout import PageContext
from pages.shared.rendering import render_html


def render_missing_results(
    page: PageContext, reason: str, render_partial_results: Callable[[], None] | None = None
) -> None:
    """An active run will have them later. `reason` explains a run that has ended."""
    page.render_heading(run_views.format_run_summary(page.run, page.translate))
    if render_partial_results:
        render_partial_results()
    if page.state.is_active:
        page.render_pending_notice()
        return
    run = page.run
    is_unfinished = run.status.final_metrics is None and run.has_model_file(
        ModelFile.STUDENT_WEIGHTS
    )
    if is_unfinished and not run_views.has_teacher_weights(run):
        reason += " " + page.translate("data.continue_hint")
    render_html(html.build_notice(reason))
