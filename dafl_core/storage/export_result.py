"""The result of `export()`, and the output of `dafl export --json`."""

from copy import replace

from msgspec import Struct, field

from dafl_core.errors import Message
from dafl_core.storage.schema import AgreementEstimate, ClassRecall, Evaluation


class ExportedFile(Struct, frozen=True, kw_only=True):
    format: str  # the flag that named it: onnx, torch, safetensors or samples
    path: str
    bytes: int
    interface: str | None
    # The two lines of its contract.
    input: str | None
    output: str | None


class ExportResult(Struct, frozen=True, kw_only=True):
    """The measurements are those of the ONNX file, and are None where there are none."""

    run: str
    model: str
    runtime: str
    files: list[ExportedFile] = field(default_factory=list)
    precision: str | None = None
    resolution: int | None = None
    speedup: float | None = None
    accuracy: float | None = None
    teacher_accuracy: float | None = None
    agreement: float | None = None
    eval_name: str | None = None
    eval_size: int | None = None
    recall_by_class: list[ClassRecall] = field(default_factory=list)
    estimated_agreement_low: float | None = None
    estimated_agreement_high: float | None = None
    warnings: list[Message] = field(default_factory=list)

    def with_evaluation(self, evaluation: Evaluation) -> ExportResult:
        return replace(
            self,
            accuracy=evaluation.accuracy,
            teacher_accuracy=evaluation.teacher_accuracy,
            agreement=evaluation.agreement,
            eval_name=evaluation.eval_name,
            eval_size=evaluation.eval_size,
            recall_by_class=evaluation.recall_by_class,
        )

    def with_estimate(self, estimate: AgreementEstimate) -> ExportResult:
        return replace(
            self, estimated_agreement_low=estimate.low, estimated_agreement_high=estimate.high
        )
