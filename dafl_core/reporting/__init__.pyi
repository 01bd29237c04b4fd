from .i18n import Translator as Translator
from .report import render_report as render_report
