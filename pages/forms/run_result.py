"""Your model's selected run: its evaluations and downloads, and the actions that read the form."""

import os

import streamlit as st

from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.jobs.evaluation_job import remove_evaluation
from dafl_core.jobs.export_formats import format_pt2_snippet
from dafl_core.jobs.launcher import evaluate_in_worker
from dafl_core.reporting import evaluation_views, html, run_views
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import Evaluation
from pages.forms.model_form import DEPLOYMENT_FIELDS, display_form_errors
from pages.shared import downloads, widgets
from pages.shared.layout import PageContext
from pages.shared.navigation import create_page
from pages.shared.rendering import FieldErrors, display_user_errors, render_caption, render_html

# `with_resume_overrides` applies each of these, or refuses a change to it.
_RESUME_FIELDS = ("eval", "seconds", "student", "speedup", "max_drop", *DEPLOYMENT_FIELDS)


def render_result(page: PageContext, form_values: dict[str, object], errors: FieldErrors) -> None:
    run, translate = page.run, page.translate
    render_html(
        html.build_panel(
            translate("model.step_result"),
            run_views.format_run_summary(run, translate),
            html.build_container("note", *run_views.build_run_details(run, translate)),
            *run_views.build_run_notes(run, translate),
        ),
        *run_views.build_run_warnings(run, translate),
    )
    if page.state.is_active:
        page.render_live_view_link()
        page.poll_state()
    elif run.has_started and run.has_model_file(ModelFile.STUDENT_WEIGHTS):
        # Before the actions, so that the downloads stay while one runs or after it fails.
        with st.container(), display_user_errors():
            button_row = st.container(horizontal=True, vertical_alignment="bottom")
            downloads.render_run_downloads(page, button_row, has_options=True)
        st.page_link(
            create_page("deploy"),
            label=translate("model.open_deploy"),
            icon=":material/rocket_launch:",
            query_params=page.get_query_params(),
        )
        actions_container = st.container()
        with st.container():
            if evaluations := run.list_evaluations():
                render_html(evaluation_views.build_evaluations_table(evaluations, translate))
                _render_removal_controls(page, evaluations)
                render_html(*evaluation_views.build_recall_panels(evaluations, translate))
        if run.can_export_file(ModelFile.STUDENT_PT2):
            render_caption(translate("model.lines"))
            st.code(format_pt2_snippet(run, ModelFile.STUDENT_PT2.value))
        with actions_container:
            _render_run_actions(page, form_values, errors)


def _render_removal_controls(page: PageContext, evaluations: list[Evaluation]) -> None:
    """A removal empties the list's selection, so that a double click removes one evaluation."""
    run, translate = page.run, page.translate
    labels = evaluation_views.list_evaluation_labels(evaluations, translate)
    labels_by_key = {
        item.key: label for label, item in zip(labels, evaluations, strict=True) if not item.is_own
    }
    if not (labels_by_key and run.is_writable):
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        key = st.selectbox(
            translate("model.added_evaluations"),
            labels_by_key,
            None,
            labels_by_key.__getitem__,
            key=f"evaluation-{hash((run.id, *labels_by_key))}",
            placeholder=translate("model.hint_added_evaluations"),
            width=320,
        )
        is_clicked = st.button(
            translate("model.remove_evaluation"), icon=":material/delete:", disabled=key is None
        )
    if is_clicked and key:
        with display_user_errors():
            remove_evaluation(run, key)
            st.rerun()


def _render_run_actions(
    page: PageContext, form_values: dict[str, object], errors: FieldErrors
) -> None:
    run, translate = page.run, page.translate
    seconds = form_values.get("seconds", run.config.budget_seconds)
    can_continue = not run_views.has_teacher_weights(run)
    with st.container(horizontal=True):
        is_evaluate_clicked = st.button(translate("model.evaluate"))
        is_continue_clicked = can_continue and st.button(
            translate("model.continue", seconds=seconds)
            if seconds
            else translate("model.continue_steps", steps=run.config.steps),
            key="continue",
        )
    if not can_continue:
        render_caption(translate("model.nothing_to_train"))
    elif "eval" not in form_values and _is_deleted_path(run.config.eval):
        render_caption(translate("model.images_deleted"))
    if is_evaluate_clicked:
        with display_form_errors(page, errors), st.spinner(translate("model.evaluating")):
            if "eval" not in form_values:
                raise DaflError(translate("model.need_images"), field="eval")
            classes = str(form_values.get("classes", "")) or None
            evaluate_in_worker(page.store, run, str(form_values["eval"]), classes)
            st.rerun()  # the summary, the warnings and the table show the stored evaluation
    if is_continue_clicked:
        with display_form_errors(page, errors):
            widgets.check_factories_allowed(run.config, translate)
            widgets.start_run(page, _create_resume_config(run, form_values), parent=run)


def _is_deleted_path(value: object) -> bool:
    """A stored config holds absolute paths; any other value is a name."""
    return isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value)


def _create_resume_config(run: Run, form_values: dict[str, object]) -> RunConfig:
    """The run holds its teacher and class names, so those fields of the form are not read."""
    overrides: dict[str, object] = {"arch": run.config.arch, "student": run.config.student}
    if _is_deleted_path(run.config.eval):
        overrides["eval"] = "none"
    overrides |= {name: form_values[name] for name in _RESUME_FIELDS if name in form_values}
    if _is_deleted_path(path := overrides.get("eval")):
        raise DaflError(t"--eval: {path} does not exist.")
    return run.config.with_resume_overrides(overrides)
