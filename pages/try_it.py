"""Try it: both networks on a drawn or uploaded image, and on the evaluation set."""

import io

import streamlit as st

from dafl_core.config.bundled import get_object_scale
from dafl_core.data.batching import PredictFunction
from dafl_core.data.drawing import preprocess_user_image
from dafl_core.data.image_decoding import decode_image
from dafl_core.errors import DaflError
from dafl_core.pipeline.model_files import create_run_predictor
from dafl_core.reporting import html, plotly_charts, prediction_views
from dafl_core.storage.arrays import Predictions, read_optional_arrays
from dafl_core.storage.run import ModelFile, Run
from pages.shared.canvas import render_canvas
from pages.shared.layout import PageContext, render_page
from pages.shared.missing_results import render_missing_results
from pages.shared.rendering import render_caption, render_figure, render_html, render_warning
from pages.shared.url_state import render_lazy_tabs

_ONNX_FILES = {"teacher": ModelFile.TEACHER_ONNX, "student": ModelFile.STUDENT_ONNX}


@st.cache_resource(
    max_entries=4, show_spinner=False, hash_funcs={Run: lambda run: str(run.directory)}
)
def get_predictor(run: Run, role: str) -> PredictFunction:
    return create_run_predictor(
        run, run.student_graph_file if role == "student" else _ONNX_FILES[role]
    )


def render_predictions(page: PageContext) -> None:
    run, translate = page.run, page.translate
    heading_container, title = st.container(), translate("try.invitation")
    left, middle, right = st.columns([1.1, 1, 1.6], gap="medium")
    with left:
        source = st.segmented_control(
            translate("try.source"),
            ("draw", "upload"),
            format_func=lambda name: translate(f"try.{name}"),
            default="draw" if run.metadata.input_shape[0] == 1 else "upload",
            required=True,
            label_visibility="collapsed",
        )
        if source == "draw":
            content, file_name = render_canvas(translate("try.draw"), translate("try.clear")), ""
        else:
            upload = st.file_uploader(translate("try.file"), max_upload_size=100)
            content, file_name = (upload.getvalue(), upload.name) if upload else (None, "")

    pixels = None
    if content:
        try:
            image = decode_image(io.BytesIO(content), file_name)
            pixels = preprocess_user_image(image, run.metadata, run.config.teacher)
        except DaflError as error:
            content = None
            with left:
                render_warning(translate.format_message(error))
    if pixels is None:
        with middle:
            render_html(
                html.build_panel(
                    translate("try.seen"),
                    html.build_container("seen", html.build_container("blank")),
                    note=translate("try.blank") if content else "",
                )
            )
    else:
        with middle, st.spinner(translate("download.creating"), show_time=True):
            logits = {role: get_predictor(run, role)(pixels)[0] for role in _ONNX_FILES}
        teacher_class, student_class = (
            prediction_views.format_answer(logits[role], run.metadata, translate)
            for role in _ONNX_FILES
        )
        title = (
            translate("try.agree", answer=teacher_class)
            if teacher_class == student_class
            else translate("try.disagree", teacher=teacher_class, student=student_class)
        )
        with middle:
            preprocessing_caption = translate(
                "try.as_glyph" if get_object_scale(run.config.teacher) else "try.as_is"
            )
            render_html(
                html.build_panel(
                    translate("try.seen"),
                    html.build_container(
                        "seen", html.build_image(pixels[0], translate("try.seen"))
                    ),
                    note=preprocessing_caption,
                )
            )
        with right:
            render_html(
                *(
                    prediction_views.build_prediction_panel(
                        role, logits[role], run.metadata, translate
                    )
                    for role in _ONNX_FILES
                )
            )
    with heading_container:
        page.render_heading(title)


def render_evaluation(page: PageContext, predictions: Predictions) -> None:
    translate, class_names = page.translate, page.run.metadata.class_names
    # A confusion matrix needs one class for each image.
    views = ("disputed", "per_class", *(() if page.run.metadata.multi_label else ("confusion",)))
    view, tab = render_lazy_tabs("view", {name: translate(f"try.{name}") for name in views})
    with tab:
        if view == "disputed":
            render_html(
                prediction_views.build_disagreements_panel(predictions, class_names, translate)
            )
        else:
            render_figure(
                (
                    plotly_charts.create_confusion_chart
                    if view == "confusion"
                    else plotly_charts.create_class_accuracy_chart
                )(predictions, class_names, translate)
            )
            if len(class_names) > plotly_charts.MAX_CLASS_COUNT:
                render_caption(translate("try.weakest"))


with render_page("try_it") as page:
    if all(map(page.run.can_export_file, _ONNX_FILES.values())):
        render_predictions(page)
        if predictions := read_optional_arrays(page.run, Predictions):
            render_evaluation(page, predictions)
        evaluation = page.run.get_primary_evaluation()
        if evaluation and not predictions and page.run.is_writable:
            render_caption(page.translate("try.no_predictions", name=evaluation.eval_name))
        elif evaluation:
            render_caption(
                page.translate(
                    "run.measured_on", name=evaluation.eval_name, size=evaluation.eval_size
                )
            )
        else:
            render_caption(page.translate("run.no_labels"))
    else:
        render_missing_results(page, page.translate("try.unavailable"))
