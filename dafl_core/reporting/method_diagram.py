"""The data flow of DAFL beside that of a GAN."""

from markupsafe import Markup

from dafl_core.reporting import html, palette
from dafl_core.reporting.i18n import Translator


def build_method_diagram(translate: Translator) -> Markup:
    def build_node(key: str, color: str) -> Markup:
        description = html.build_container("note", translate(f"diagram.{key}_does"))
        return Markup('<div class="dafl-node" style="border-color:{}"><b>{}</b>{}</div>').format(
            color, translate(f"diagram.{key}"), description
        )

    right_arrow, left_arrow = Markup("<span>→</span>"), Markup("<span>←</span>")
    generator = build_node("generator", palette.GENERATED)
    teacher = build_node("teacher", palette.TEACHER)
    student = build_node("student", palette.STUDENT)
    discriminator = build_node("discriminator", palette.BASELINE)
    real_images = build_node("real", palette.REAL)
    flows = {
        "ours": (generator, right_arrow, teacher, right_arrow, student),
        "gan": (generator, right_arrow, discriminator, left_arrow, real_images),
    }
    panels = (
        html.build_panel(
            translate(f"diagram.{key}"),
            html.build_container("flow", *elements),
            note=translate(f"diagram.{key}_note"),
        )
        for key, elements in flows.items()
    )
    return html.build_container("row", *panels)
