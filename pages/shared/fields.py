"""The labels of RunConfig fields."""

from dafl_core.reporting.i18n import LANGUAGES, Translator, load_field_labels


def get_field_label(name: str, translate: Translator) -> str:
    """The label by which `translate.format_message` names the field."""
    return load_field_labels()[name][list(LANGUAGES).index(translate.language)]
