"""Losses: each loss function's value for the same predictions."""

import numpy as np
import pandas as pd
import streamlit as st

from dafl_core.analysis import loss_examples
from dafl_core.data.label_interpretation import LabelInterpretation, LabelOptions
from dafl_core.data.probability_table import ProbabilityTable, read_probability_table
from dafl_core.evaluation.metrics import softmax
from dafl_core.reporting import html, loss_views, palette, plotly_charts, run_views
from dafl_core.reporting.i18n import Translator
from dafl_core.storage.arrays import RepresentationAnalysis, read_arrays, read_optional_arrays
from dafl_core.storage.run import DEMO_RUN, Run
from pages.shared import widgets
from pages.shared.layout import render_page
from pages.shared.rendering import (
    render_caption,
    render_figure,
    render_html,
    render_svg_html,
    render_warning,
)
from pages.shared.uploads import render_uploader
from pages.shared.url_state import render_lazy_tabs

_EXAMPLE_CSV = "cat,dog,fox,label\n0.7,0.2,0.1,cat\n0.3,0.3,0.4,dog"


def load_analysis(
    run: Run, translate: Translator
) -> tuple[RepresentationAnalysis, tuple[str, ...]]:
    """With the class names. Says whose outputs they are: DEMO_RUN's if `run` has no usable ones."""
    analysis = read_optional_arrays(run, RepresentationAnalysis)
    if analysis and not run.metadata.multi_label:
        label = run_views.format_run_label(run, translate)
        render_caption(translate("losses.outputs_of", run=label))
        return analysis, run.metadata.class_names
    reason_key = "losses.recorded_multi_label" if analysis else "losses.recorded_no_outputs"
    render_html(html.build_notice(translate(reason_key)))
    return read_arrays(DEMO_RUN, RepresentationAnalysis), DEMO_RUN.metadata.class_names


def read_user_table(translate: Translator) -> ProbabilityTable:
    """The pasted text or the uploaded file, whichever was given last."""
    left, right = st.columns(2)
    csv_text = left.text_area(
        translate("losses.paste"),
        _EXAMPLE_CSV,
        key="losses_text",
        persist_state="session",
        on_change=lambda: st.session_state.update(losses_file=None),
    )
    with right:
        render_uploader(
            translate("losses.upload"),
            "losses_upload",
            lambda name, content: st.session_state.update(losses_file=(name, content)),
            max_megabytes=5,
        )
        if uploaded_file := st.session_state.get("losses_file"):
            render_caption(translate("losses.using_file", name=uploaded_file[0]))
            st.button(
                translate("losses.use_text"),
                on_click=lambda: st.session_state.update(losses_file=None),
            )
    table = read_probability_table(
        uploaded_file[1] if uploaded_file else csv_text.encode(),
        lambda options: select_label_interpretation(options, translate),
    )
    for note in loss_views.list_column_notes(table, translate):
        render_caption(note)
    return table


def select_label_interpretation(
    options: LabelOptions, translate: Translator
) -> LabelInterpretation:
    """Shows which column and numbering give the true classes. Asks if the table is ambiguous."""
    descriptions = [
        loss_views.format_label_interpretation(interpretation, translate)
        for interpretation in options.interpretations
    ]
    if options.default and len(descriptions) == 1:
        render_caption(f"{translate('losses.labels_from')}: {descriptions[0]}")
        return options.default
    # An answer applies to one table only. It is kept outside the widget, which may be hidden.
    answers = st.session_state.setdefault("losses_label_answers", {})
    table_key = hash(options)
    widget_key = f"losses_labels_{table_key}_{translate.language}"
    default_index = options.interpretations.index(options.default) if options.default else None
    index = answers[table_key] = st.selectbox(
        translate("losses.labels_from"),
        range(len(descriptions)),
        index=answers.get(table_key, default_index),
        format_func=descriptions.__getitem__,
        placeholder=translate("losses.labels_choose"),
        key=widget_key,
    )
    return options.get_default() if index is None else options.interpretations[index]


def select_probability_table(run: Run, translate: Translator) -> ProbabilityTable:
    example = st.pills(
        translate("losses.example"),
        [*loss_examples.EXAMPLES, "models", "own"],
        format_func=lambda name: translate(f"losses.example_{name}"),
        default="first",
        required=True,
        label_visibility="collapsed",
        key="losses_example",
        persist_state="session",
    )
    if example == "models":
        analysis, class_names = load_analysis(run, translate)
        teacher, student = softmax(analysis.gallery_logits.astype(float))
        return ProbabilityTable(classes=class_names, predictions=student, targets=teacher)
    return read_user_table(translate) if example == "own" else loss_examples.EXAMPLES[example]


def render_probability_editor(
    role: str, table: ProbabilityTable, translate: Translator
) -> np.ndarray | None:
    """The edited `role` of `table`, or None after rendering its validation issues."""
    render_html(html.build_panel(translate(f"losses.{role}")))
    # The whole table identifies the editor: two examples may have equal targets.
    key = f"{role}-{hash((table.classes, table.predictions.tobytes(), table.targets.tobytes()))}"
    state_key = f"losses_{role}_{st.session_state['losses_example']}"
    previous_key, values, edited_values = st.session_state.get(state_key, (None, None, None))
    if key != previous_key:
        values = getattr(table, role)
    elif key not in st.session_state:
        values = edited_values  # Streamlit drops the edits of an editor that was hidden
    # Numbered columns, since two classes may share a name.
    columns = {
        str(index): st.column_config.NumberColumn(name, format="%.3g", step=1e-9)
        for index, name in enumerate(table.classes)
    }
    edited_frame = st.data_editor(
        pd.DataFrame(values, columns=list(columns)),
        column_config=columns,
        hide_index=True,
        height=min(178, 38 + 35 * len(values)),
        key=key,
    )
    edited_values = edited_frame.to_numpy(float, na_value=np.nan)
    st.session_state[state_key] = key, values, edited_values
    if issues_table := loss_views.build_validation_table(edited_values, table.classes, translate):
        render_html(issues_table)
        return None
    return np.asarray(edited_values)


def render_comparison_tab(run: Run, translate: Translator) -> None:
    table = select_probability_table(run, translate)
    left, right = st.columns(2, gap="medium")
    with left:
        predictions = render_probability_editor("predictions", table, translate)
    with right:
        targets = render_probability_editor("targets", table, translate)
    if predictions is None or targets is None:
        render_warning(translate("losses.fix"))
        return
    bars = (
        loss_views.build_distribution_panel("", probabilities[0], table.classes, color)
        for probabilities, color in ((predictions, palette.STUDENT), (targets, palette.TEACHER))
    )
    render_html(
        html.build_container("row", *bars),
        loss_views.build_losses_table(predictions, targets, table.classes, translate),
    )
    left, right = st.columns([1, 5], vertical_alignment="center")
    k = left.number_input("k", 1, len(table.classes), min(2, len(table.classes)))
    with right:
        render_html(loss_views.build_accuracy_metrics(predictions, targets, k, translate))


def render_soft_targets_tab(_run: Run, translate: Translator) -> None:
    render_html(
        html.build_notice(translate("losses.soft_lead")),
        loss_views.build_target_comparison(translate),
    )


def render_gradient_tab(_run: Run, translate: Translator) -> None:
    render_html(html.build_notice(translate("losses.gradient_lead")))
    probabilities, curves = loss_examples.compute_loss_curves()
    for index, (column, title) in enumerate(zip(st.columns(2), ("loss", "gradient"), strict=True)):
        series = [
            (translate(f"losses.{name}"), probabilities, values[index])
            for name, values in curves.items()
        ]
        with column:
            render_figure(
                plotly_charts.create_line_chart(
                    series, translate("losses.true_share"), translate(f"losses.{title}")
                )
            )
    render_html(
        html.build_notice(translate("losses.epsilon_lead")),
        loss_views.build_epsilon_table(translate),
    )


def render_plateau_tab(_run: Run, translate: Translator) -> None:
    render_html(html.build_notice(translate("losses.plateau_lead")))
    probabilities, loss, accuracy = loss_examples.compute_accuracy_plateau()
    series = [
        (translate("losses.cross_entropy"), probabilities, loss),
        (translate("live.accuracy"), probabilities, accuracy),
    ]
    render_figure(
        plotly_charts.create_line_chart(
            series, translate("losses.plateau_axis"), translate("losses.value")
        )
    )


def render_temperature_tab(run: Run, translate: Translator) -> None:
    render_html(html.build_notice(translate("losses.temperature_lead")))
    analysis, class_names = load_analysis(run, translate)
    left, right = st.columns(2, gap="medium")
    temperature = left.slider(translate("distil.temperature"), 1.0, 20.0, 4.0, 0.5)
    index = (
        right.segmented_control(
            translate("filters.image"),
            range(1, len(analysis.gallery_images) + 1),
            default=1,
            required=True,
        )
        - 1
    )
    teacher, student = analysis.gallery_logits[:, index]
    bars = (
        loss_views.build_distribution_panel(
            translate(f"role.{role}"), softmax(logits / temperature), class_names, color
        )
        for role, logits, color in (
            ("teacher", teacher, palette.TEACHER),
            ("student", student, palette.STUDENT),
        )
    )
    loss = translate(
        "losses.distillation_is",
        value=loss_examples.compute_distillation_loss(student[None], teacher[None], temperature),
    )
    image = html.build_panel(
        translate("try.seen"),
        html.build_container(
            "seen", html.build_image(analysis.gallery_images[index], translate("try.seen"))
        ),
        note=loss,
    )
    render_html(html.build_container("row", image, *bars))


def render_generator_losses_tab(run: Run, translate: Translator) -> None:
    analysis, class_names = load_analysis(run, translate)
    weights = {}
    weight_fields = {"activation": "alpha", "entropy": "beta", "onehot": "onehot"}
    for column, (loss_name, field_name) in zip(
        st.columns(3, gap="medium"), weight_fields.items(), strict=True
    ):
        with column:
            weights[loss_name] = widgets.render_weight_slider(field_name, translate)
    render_svg_html(
        "terms",
        loss_views.build_generator_losses_panel(
            analysis.generated_logits,
            analysis.generated_activation,
            weights,
            class_names,
            translate,
        ),
    )


_TAB_RENDERERS = {
    "compare": render_comparison_tab,
    "soft": render_soft_targets_tab,
    "gradient": render_gradient_tab,
    "plateau": render_plateau_tab,
    "temperature": render_temperature_tab,
    "dafl": render_generator_losses_tab,
}

with render_page("losses") as page:
    render_html(
        html.build_headline(page.translate("losses.headline")),
        *run_views.build_run_warnings(page.run, page.translate),
    )
    name, tab = render_lazy_tabs(
        "view", {name: page.translate(f"losses.tab_{name}") for name in _TAB_RENDERERS}
    )
    with tab:
        _TAB_RENDERERS[name](page.run, page.translate)
