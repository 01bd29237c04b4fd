"""Deleting a run or a sweep: a confirmation that names it, and a notice with Undo.

Confirm is aligned left, and Delete and Undo right, so that the second click of a double click
never lands on the next step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import streamlit as st

from dafl_core.errors import DaflError, Message, describe_os_error
from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator
from pages.shared.rendering import render_html, render_warning

_MAX_NOTICE_COUNT = 3


@dataclass
class DeletionState:
    """Of one kind of job, in one browser session."""

    pending_id: str | None = None
    deleted_labels: dict[str, str] = field(default_factory=dict)  # by ID, oldest first
    error: Message | None = None

    def request(self, job_id: str | None) -> None:
        self.pending_id = job_id

    def confirm(self, job_id: str, label: str, delete: Callable[[], None]) -> None:
        if self.pending_id == job_id:
            self.pending_id = None
            # First, because a second click can interrupt `delete` after it has moved the job.
            self.deleted_labels[job_id] = label
            if not self.attempt(delete):
                del self.deleted_labels[job_id]

    def undo(self, job_id: str, restore: Callable[[str], None]) -> None:
        if self.deleted_labels.pop(job_id, None) is not None:
            self.attempt(lambda: restore(job_id))

    def attempt(self, action: Callable[[], None]) -> bool:
        """A callback runs before the page, so its error is kept for `render_deletion_notices`."""
        try:
            action()
        except DaflError as error:
            self.error = error.message
        except OSError as error:
            self.error = describe_os_error(error)
        else:
            return True
        return False


def get_deletion_state(kind: str) -> DeletionState:
    """`kind` is `run` or `sweep`."""
    state: DeletionState = st.session_state.setdefault(f"deletion_{kind}", DeletionState())
    return state


def render_confirmation(
    kind: str, job_id: str, label: str, delete: Callable[[], None], translate: Translator
) -> None:
    """Renders nothing unless the deletion of `job_id` was requested."""
    state = get_deletion_state(kind)
    if state.pending_id != job_id:
        return
    render_warning(translate(f"deletion.confirm_{kind}", label=label))
    with st.container(horizontal=True):
        st.button(
            translate("deletion.confirm"),
            key=f"confirm-{job_id}",
            type="primary",
            on_click=state.confirm,
            args=(job_id, label, delete),
        )
        st.button(
            translate("deletion.cancel"),
            key=f"cancel-{job_id}",
            on_click=state.request,
            args=(None,),
        )


def render_deletion_notices(
    kind: str, restore: Callable[[str], None], translate: Translator
) -> None:
    state = get_deletion_state(kind)
    # One container, so that the elements after it keep their positions and their state.
    with st.container(gap="xsmall"):
        if state.error:
            render_warning(translate.format_message(state.error))
            state.error = None
        for job_id, label in list(state.deleted_labels.items())[-_MAX_NOTICE_COUNT:]:
            with st.container(
                horizontal=True, vertical_alignment="center", horizontal_alignment="right"
            ):
                render_html(html.build_notice(translate(f"deletion.deleted_{kind}", label=label)))
                st.button(
                    translate("deletion.undo"),
                    key=f"undo-{job_id}",
                    icon=":material/undo:",
                    on_click=state.undo,
                    args=(job_id, restore),
                )
