"""The JSON records of the run format. `field(name=…)` gives a stored key that differs."""

import copy
import json
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Struct, field

from dafl_core.config.budgets import MIN_USEFUL_STEPS
from dafl_core.config.metadata import ModelMetadata, Resolution
from dafl_core.errors import Message

if TYPE_CHECKING:
    from dafl_core.config.run_config import RunConfig

# Each format so far only adds optional keys and files, so older ones are read without migration.
FORMAT_VERSION = 3
# Where a ModelMetadata is stored inside a safetensors file and inside a .pt2 archive.
SAFETENSORS_METADATA_KEY = "card"
PT2_METADATA_FILE = "card.json"
_EMPTY_MESSAGE = Message("")


def encode_json(record: object, *, indent: int | None = None) -> str:
    # Unlike msgspec.json, the json module round-trips NaN and the surrogates in non-UTF-8 paths.
    return json.dumps(msgspec.to_builtins(record, enc_hook=_encode_message), indent=indent)


def encode_output_json(record: object) -> str:
    """For --json, where a Message is its English text."""
    return json.dumps(msgspec.to_builtins(record, enc_hook=str.__str__))


def decode_json[Record](text: str | bytes, record_type: type[Record]) -> Record:
    """Raises ValueError if `text` is not JSON or does not match `record_type`."""
    return msgspec.convert(json.loads(text), record_type, dec_hook=_decode_message)


class _MessageRecord(Struct):
    template: str
    values: list[Message]
    field: str | None


def _encode_message(message: Message) -> str | _MessageRecord:
    if not message.values and message.field == Message(message.template).field:
        return message.template
    return _MessageRecord(message.template, list(map(Message, message.values)), message.field)


def _decode_message(_type: type, value: object) -> Message:
    if isinstance(value, str):
        return Message(value)
    record = msgspec.convert(value, _MessageRecord, dec_hook=_decode_message)
    return Message.from_parts(record.template, record.values, record.field)


def encode_onnx_metadata(metadata: ModelMetadata) -> dict[str, str]:
    """ONNX `metadata_props`: one JSON value for each field."""
    values = msgspec.to_builtins(metadata)
    return {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}


def decode_onnx_metadata(properties: dict[str, str]) -> ModelMetadata | None:
    """None for a file that this package did not export."""
    names = properties.keys() & ModelMetadata.__dataclass_fields__.keys()
    try:
        return msgspec.convert(
            {name: json.loads(properties[name]) for name in names}, ModelMetadata
        )
    except ValueError:
        return None


class ModelConstruction(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What building a network needs besides its architecture's name. All of it is data."""

    is_pruned: bool = False  # each layer has the width of its stored tensors
    resolution: Resolution | None = None  # of the network, if its input is resized for it
    removed_blocks: tuple[str, ...] = ()
    timm_arguments: dict[str, Any] | None = None
    transformers_config: dict[str, Any] | None = None
    onnx_graph: str | None = None


class WeightsHeader(Struct, frozen=True):
    """The part of a safetensors file's card that is not a ModelMetadata field."""

    construction: ModelConstruction = ModelConstruction()


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    INTERRUPTED = "interrupted"

    @property
    def is_active(self) -> bool:
        return self in (State.QUEUED, State.RUNNING)


class Stage(StrEnum):
    SYNTHESIS = "synthesis"
    SENSITIVITY = "sensitivity"
    SEARCH = "search"
    TRAINING = "training"
    EXPORT = "export"


class Progress(Struct, frozen=True, kw_only=True):
    """`fraction` is of the budget. Each loss is the mean since the previous report."""

    step: int = 0
    seconds: float = 0.0
    fraction: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    is_paused: bool = False
    remaining_seconds: float | None = None  # None while it cannot be known
    stage: Stage = Stage.TRAINING
    stage_fraction: float = 0.0

    @property
    def is_selecting(self) -> bool:
        return self.stage in (Stage.SENSITIVITY, Stage.SEARCH)


class Event(Struct, frozen=True, kw_only=True):
    """One entry of a run's history. Event i corresponds to snapshot i."""

    step: int
    seconds: float
    losses: dict[str, float]
    accuracy: float | None  # on the online subset
    class_accuracy: list[float | None] | None = None  # None for a class with no image
    agreement_estimate: AgreementEstimate | None = None  # in place of `accuracy`


class LossWeights(Struct, frozen=True):
    onehot: float
    alpha: float
    beta: float

    @property
    def by_loss_name(self) -> dict[str, float]:
        return {"onehot": self.onehot, "activation": self.alpha, "entropy": self.beta}


class WeightChange(Struct, frozen=True, kw_only=True):
    """New loss weights that were applied during training."""

    step: int
    seconds: float
    weights: LossWeights


class RunControl(Struct, frozen=True, kw_only=True):
    weights: LossWeights | None = None  # None: the config's
    is_paused: bool = False
    step_count: int = 0  # single steps requested so far


class ModelProfile(Struct, frozen=True, kw_only=True):
    """FLOPs are for one image."""

    parameters: int
    flops: int
    bytes: int
    latency_ms: float | None = None  # see RunProfile.latency_setting
    resolution: Resolution | None = None  # None: the input's
    file_bytes: int | None = None  # of the ONNX file that was timed


class LatencySetting(Struct, frozen=True):
    batch_size: int = 1
    thread_count: int = 1

    @classmethod
    def from_config(cls, config: RunConfig) -> Self:
        return cls(config.latency_batch, config.latency_threads)


class LayerTiming(Struct, frozen=True, kw_only=True):
    name: str
    width: int
    latency_ms: float


class AgreementEstimate(Struct, frozen=True, kw_only=True):
    """The expected agreement with the teacher on real images, and a range for it."""

    expected: float
    low: float
    high: float
    logit_error: float  # on generated images; the other fields are derived from it


class CandidateSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One possible student. With a run's `teacher` or `student` weights, it is an ONNX file."""

    model: str  # teacher; pruned, which is the teacher without some blocks or channels; or student
    precision: str
    resolution: Resolution
    removed_blocks: tuple[str, ...] = ()  # this and `widths` are those of `pruned`
    widths: tuple[int, ...] = ()  # of each searched group of channels


class FrontierPoint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A candidate's predicted costs, as fractions of the float32 teacher's."""

    spec: CandidateSpec
    flop_ratio: float
    parameter_ratio: float
    latency_ratio: float  # equals `flop_ratio` if no layer was timed
    logit_error: float | None = None  # None if the search did not predict it
    measured_latency_ratio: float | None = None


class Frontier(Struct, frozen=True, kw_only=True):
    points: list[FrontierPoint] = field(default_factory=list)
    selected: CandidateSpec | None = None  # from which the student was trained


class TensorSpec(Struct, frozen=True, kw_only=True):
    name: str
    shape: tuple[int, ...]  # -1 for the batch axis
    element_type: int = 1  # an onnx.TensorProto.DataType; float32


class TeacherInterface(Struct, frozen=True, kw_only=True):
    """Where a network's outputs enter the teacher's own ONNX file, or stand for its module's."""

    scores: TensorSpec
    activation: str | None  # gives `scores` from the logits
    has_single_logit: bool  # `scores` has one value for each image, that of class 1
    other_outputs: dict[str, TensorSpec]  # by position or key; only the teacher computes them


class ClassRecall(Struct, frozen=True, kw_only=True):
    name: str
    count: int  # of images with this label
    recall: float
    teacher_recall: float
    lost_count: int  # the images that only the teacher gets right


class CandidateMetrics(Struct, frozen=True, kw_only=True):
    """The measurements of a candidate's file. `accuracy` and `agreement` need labeled images."""

    spec: CandidateSpec = field(name="variant")
    latency_ms: float
    bytes: int
    accuracy: float | None = None
    agreement: float | None = None
    agreement_estimate: AgreementEstimate
    recall_by_class: list[ClassRecall] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)


class Deployment(Struct, frozen=True, kw_only=True):
    """The result of `deploy()`. The teacher is the first candidate, and the student the second."""

    setting: LatencySetting
    eval_name: str | None
    eval_size: int | None
    candidates: list[CandidateMetrics]
    teacher_layers: list[LayerTiming]
    student_layers: list[LayerTiming]
    warnings: list[Message] = field(default_factory=list)  # about the teacher and the images


class RunProfile(Struct, frozen=True, kw_only=True):
    """What is measured before training starts; the result of `forecast()` and --dry-run."""

    arch: str
    teacher: ModelProfile
    student: ModelProfile
    init: str  # inherit, scratch or continued
    device: str
    step_seconds: float
    expected_steps: int
    suggested_seconds: int | None  # set if the budget is too short for this teacher
    eval_name: str | None
    eval_size: int | None
    # The live subset is the part of the evaluation set that is scored during training.
    live_eval_size: int | None
    teacher_accuracy: float | None
    live_teacher_accuracy: float | None
    hardware: str = ""
    precision: str = "float32"  # of the student's ONNX file
    is_student_pending: bool = False  # until the search has chosen it, `student` is the teacher
    is_student_teacher: bool = False  # it has the teacher's weights, at any resolution
    recipe: dict[str, Any] | None = None  # the resolved recipe; None in formats 1 and 2
    # Set once both latencies are measured in ONNX Runtime. Those of format 1 are torch's.
    latency_setting: LatencySetting | None = None
    min_useful_steps: int = MIN_USEFUL_STEPS
    initial_accuracy: float | None = None  # of the student at step 0, on the online subset
    budget_seconds: float | None = None  # None for a budget in steps, and in format 1
    warnings: list[Message] = field(default_factory=list)  # about the teacher and the datasets
    student_warnings: list[Message] = field(default_factory=list)  # known before training
    notes: list[Message] = field(default_factory=list)  # what was assumed or ignored

    @property
    def speedup(self) -> float | None:
        """Measured in ONNX Runtime."""
        teacher, student = self.teacher.latency_ms, self.student.latency_ms
        return teacher / student if self.latency_setting and teacher and student else None

    def with_measurements(
        self, setting: LatencySetting, files: Sequence[bytes], latencies: Sequence[float]
    ) -> RunProfile:
        """`files` and `latencies` are the teacher's and the student's."""
        teacher, student = (
            copy.replace(profile, latency_ms=latency, file_bytes=len(file))
            for profile, file, latency in zip(
                (self.teacher, self.student), files, latencies, strict=True
            )
        )
        return copy.replace(self, latency_setting=setting, teacher=teacher, student=student)


class FinalMetrics(Struct, frozen=True, kw_only=True):
    """Of the last student. `accuracy` and `agreement` are None without labeled images."""

    accuracy: float | None
    agreement: float | None
    effective_classes: float
    collapsed: bool
    real_image_count: int = field(name="real_images")
    synthetic_agreement: float | None = None  # measured only without labeled images
    agreement_estimate: AgreementEstimate | None = None  # likewise


class Evaluation(Struct, frozen=True, kw_only=True):
    """Both networks on one labeled dataset. The field names are released."""

    accuracy: float
    teacher_accuracy: float
    agreement: float
    eval_name: str
    eval_size: int
    warnings: list[Message] = field(default_factory=list)
    recall_by_class: list[ClassRecall] = field(default_factory=list)  # of classes with an image
    eval_id: str = ""  # a hash of the images, in any order; empty in format 2
    is_own: bool = False  # made by the run itself, from --eval

    @property
    def key(self) -> str:
        """Identifies the images."""
        return self.eval_id or f"{self.eval_name}:{self.eval_size}"


class RunSegment(Struct, frozen=True, kw_only=True):
    """The training that one run contributed to a student."""

    run_id: str
    recipe: str
    data_free: bool
    seconds: float
    steps: int
    real_image_count: int
    selected_on_real_data: bool = False


class Status(Struct, frozen=True, kw_only=True):
    state: State
    progress: Progress = field(default_factory=Progress)
    final_metrics: FinalMetrics | None = field(default=None, name="outcome")
    message: Message = _EMPTY_MESSAGE


class BaselineResult(Struct, frozen=True, kw_only=True):
    """The teacher, compressed without training."""

    method: str
    setting: str
    bytes: int
    accuracy: float


class FormatHeader(Struct, frozen=True, kw_only=True):
    format_version: int = field(name="format")


class RunRecord(FormatHeader, frozen=True, kw_only=True):
    created: str  # ISO 8601
    parent_id: str | None = field(default=None, name="parent")
    ancestors: list[RunSegment] | None = None  # oldest first; None in format 1
    is_parent_from_scratch: bool = False
    config: dict[str, Any] = field(name="settings")


class SweepRecord(FormatHeader, frozen=True, kw_only=True):
    fingerprint: str
    config: dict[str, Any] = field(name="plan")


class TrialRecord(Struct, frozen=True, kw_only=True):
    variant_name: str = field(name="row")
    config: dict[str, Any] = field(name="settings")


class WorkerRecord(Struct, frozen=True, array_like=True):
    pid: int
    start_time: float
    host: str | None = None  # None in format 1
