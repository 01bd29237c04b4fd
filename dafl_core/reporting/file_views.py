"""What a downloadable file takes and returns."""

from markupsafe import Markup

from dafl_core.onnx_graphs.contract import Contract
from dafl_core.reporting import html
from dafl_core.reporting.i18n import Translator


def build_contract(contract: Contract, translate: Translator) -> Markup:
    return html.build_container(
        "contract",
        html.build_bold(translate("download.input")),
        html.build_container("value", translate.format_message(contract.input)),
        html.build_bold(translate("download.output")),
        html.build_container("value", translate.format_message(contract.output)),
    )
