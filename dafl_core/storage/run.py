"""Typed access to a run's files. They hold data only: opening a run executes nothing."""

import io
import os
import secrets
import traceback
import zipfile
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Self

from dafl_core.config.bundled import ASSETS_DIRECTORY, BUNDLED_TEACHERS
from dafl_core.config.limits import MIN_CONCLUSIVE_IMAGE_COUNT
from dafl_core.config.metadata import ImageDomain, ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.storage.job_directory import (
    STATUS_FILE,
    WORKER_FILE,
    JobDirectory,
    check_output_directory,
    write_atomically,
)
from dafl_core.storage.schema import (
    FORMAT_VERSION,
    CandidateSpec,
    Deployment,
    Evaluation,
    Event,
    Frontier,
    LatencySetting,
    LossWeights,
    RunProfile,
    RunRecord,
    RunSegment,
    State,
    Status,
    TeacherInterface,
    WeightChange,
    decode_json,
    encode_json,
)

RECORDINGS_DIRECTORY = ASSETS_DIRECTORY / "recorded"
_CONFIG_FILE = "config.json"
_NAME_FILE = "name.json"
_METADATA_FILE = "card.json"
_PROFILE_FILE = "forecast.json"
_DEPLOYMENT_FILE = "deployment.json"
_FRONTIER_FILE = "frontier.json"
_INTERFACE_FILE = "interface.json"
_EVENTS_FILE = "events.jsonl"
_WEIGHT_CHANGES_FILE = "weight_changes.jsonl"
_EVALUATIONS_FILE = "evaluations.jsonl"


class ModelFile(StrEnum):
    TEACHER_WEIGHTS = "teacher.safetensors"
    TEACHER_ONNX = "teacher.onnx"
    ORIGINAL_ONNX = "original.onnx"  # the user's file, if the teacher is one
    STUDENT_WEIGHTS = "student.safetensors"
    STUDENT_ONNX = "student.onnx"
    STUDENT_PT2 = "student.pt2"
    TEACHER_INT8_ONNX = "teacher.int8.onnx"
    STUDENT_INT8_ONNX = "student.int8.onnx"


# By model and precision.
GRAPH_FILES = {
    ("teacher", "float32"): ModelFile.TEACHER_ONNX,
    ("teacher", "int8"): ModelFile.TEACHER_INT8_ONNX,
    ("student", "float32"): ModelFile.STUDENT_ONNX,
    ("student", "int8"): ModelFile.STUDENT_INT8_ONNX,
}
# The file from which each int8 file is derived.
FLOAT32_FILES = {
    GRAPH_FILES[model, "int8"]: GRAPH_FILES[model, "float32"] for model in ("teacher", "student")
}


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="dafl-")


def generate_run_id() -> str:
    """IDs sort by creation time."""
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def is_run_directory(path: str | Path) -> bool:
    return os.path.isfile(os.path.join(path, _CONFIG_FILE))


@dataclass(frozen=True)
class Run(JobDirectory):
    """The .npz files are read and written by `storage.arrays`, which imports NumPy."""

    job_type: ClassVar[str] = "run"

    @classmethod
    def create(cls, directory: Path, config: RunConfig, parent: Run | None = None) -> Self:
        """A queued run that the current process owns."""
        run = cls(directory.resolve())
        check_output_directory(run.directory)
        # Fails for the second of two processes that were given the same directory.
        (run.directory / "snapshots").mkdir(parents=True)
        run.register_worker(os.getpid())
        run.set_status(Status(state=State.QUEUED))
        record = RunRecord(
            format_version=FORMAT_VERSION,
            created=datetime.now().astimezone().isoformat(),
            parent_id=parent.id if parent else None,
            ancestors=parent.list_history() if parent else [],
            is_parent_from_scratch=bool(parent and parent.has_started and parent.is_from_scratch),
            config=config.with_absolute_paths().to_mapping(),
        )
        run.write_json(_CONFIG_FILE, record)
        return run

    @property
    def is_recorded(self) -> bool:
        """True for the read-only runs that ship with the package."""
        return self.directory.parent == RECORDINGS_DIRECTORY

    @property
    def is_writable(self) -> bool:
        return not self.is_recorded and os.access(self.directory, os.W_OK)

    @cached_property
    def _record(self) -> RunRecord:
        return self.read_versioned_json(_CONFIG_FILE, RunRecord)

    @cached_property
    def config(self) -> RunConfig:
        return RunConfig.from_mapping(self._record.config)

    def set_budget(self, seconds: float) -> None:
        """Stores the budget that was sized for the teacher, as if it had been given."""
        record = replace(self._record, config=self._record.config | {"seconds": seconds})
        self.write_json(_CONFIG_FILE, record)
        for cached_name in ("_record", "config"):
            vars(self).pop(cached_name, None)

    def list_history(self) -> list[RunSegment]:
        """The runs that trained this student, oldest first and ending with this one."""
        ancestors = self._record.ancestors
        if ancestors is None:
            # Format 1 stores only the parent's ID, and the parent may have been deleted.
            parent = Run(self.directory.parent / Path(self.parent_id or self.id).name)
            has_parent = parent.is_valid() and parent.created < self.created
            ancestors = parent.list_history() if has_parent else []
        status = self.status
        segment = RunSegment(
            run_id=self.id,
            recipe=self.config.recipe,
            data_free=not (self.config.trains_on_real_data or self.config.selects_on_real_data),
            selected_on_real_data=self.config.selects_on_real_data,
            seconds=status.progress.seconds,
            steps=status.progress.step,
            real_image_count=status.final_metrics.real_image_count if status.final_metrics else 0,
        )
        return [*ancestors, segment]

    @property
    def format_version(self) -> int:
        return self._record.format_version

    @property
    def parent_id(self) -> str | None:
        """The run that this one continues."""
        return self._record.parent_id

    @property
    def created(self) -> datetime:
        with self.report_corruption(_CONFIG_FILE):
            return datetime.fromisoformat(self._record.created).astimezone()

    @property
    def name(self) -> str:
        return self.read_json(_NAME_FILE, str) if self.has_file(_NAME_FILE) else self.config.name

    def rename(self, name: str) -> None:
        self.write_json(_NAME_FILE, name)

    def is_valid(self) -> bool:
        """False if the config or the status cannot be read."""
        try:
            return bool(self.config and self.created and self.status)
        except DaflError:
            return False

    @property
    def has_started(self) -> bool:
        """True once `metadata` and `profile` exist."""
        return self.has_file(_PROFILE_FILE)

    @cached_property
    def metadata(self) -> ModelMetadata:
        """The teacher's."""
        return self.read_json(_METADATA_FILE, ModelMetadata)

    @property
    def profile(self) -> RunProfile:
        """Not cached: its student changes when the search selects one."""
        return self.read_json(_PROFILE_FILE, RunProfile)

    @property
    def is_from_scratch(self) -> bool:
        """Whether the student began with random weights, in this run or in an ancestor."""
        return self.profile.init == "scratch" or self._record.is_parent_from_scratch

    def mark_started(
        self, metadata: ModelMetadata, profile: RunProfile, library_versions: dict[str, str]
    ) -> None:
        self.write_json("libraries.json", library_versions)
        self.write_json(_METADATA_FILE, metadata)
        self.set_profile(profile)
        self.set_status(Status(state=State.RUNNING))

    def set_profile(self, profile: RunProfile) -> None:
        self.write_json(_PROFILE_FILE, profile)

    def read_events(self) -> list[Event]:
        return self._read_json_lines(_EVENTS_FILE, Event)

    def append_event(self, event: Event) -> None:
        self._append_json_line(_EVENTS_FILE, event)

    def read_weight_changes(self) -> list[WeightChange]:
        return self._read_json_lines(_WEIGHT_CHANGES_FILE, WeightChange)

    def append_weight_change(self, change: WeightChange) -> None:
        self._append_json_line(_WEIGHT_CHANGES_FILE, change)

    def get_current_weights(self) -> LossWeights:
        if changes := self.read_weight_changes():
            return changes[-1].weights
        return LossWeights(self.config.onehot, self.config.alpha, self.config.beta)

    def list_evaluations(self) -> list[Evaluation]:
        """The run's own evaluation, then the latest one of each other set of images."""
        stored = self._read_json_lines(_EVALUATIONS_FILE, Evaluation)
        own = [item for item in stored if item.is_own][-1:] or self._derive_own_evaluations()
        # With other labels, the run's own images give another teacher accuracy.
        own_keys = {(item.key, item.teacher_accuracy) for item in own}
        added = {item.key: item for item in stored if not item.is_own}.values()
        return own + [item for item in added if (item.key, item.teacher_accuracy) not in own_keys]

    def get_primary_evaluation(self) -> Evaluation | None:
        """The one that headlines and tables show: the first, with a conclusive one preferred."""
        evaluations = self.list_evaluations()
        return min(evaluations, key=lambda item: not self.is_conclusive(item), default=None)

    def is_conclusive(self, evaluation: Evaluation) -> bool:
        """False if the set has too few images, or too few of the classes, to judge a student."""
        size, class_count = evaluation.eval_size, len(evaluation.recall_by_class)
        is_narrow = 0 < class_count <= min(self.metadata.class_count, size) / 2
        return size >= MIN_CONCLUSIVE_IMAGE_COUNT and not is_narrow

    def append_evaluation(self, evaluation: Evaluation) -> None:
        self._append_json_line(_EVALUATIONS_FILE, evaluation)

    def remove_evaluation(self, key: str) -> None:
        """The run's own evaluation stays, as it may have decided the run's state."""
        stored = self._read_json_lines(_EVALUATIONS_FILE, Evaluation)
        kept = [item for item in stored if item.is_own or item.key != key]
        if len(kept) == len(stored):
            keys = ", ".join(dict.fromkeys(item.key for item in stored if not item.is_own)) or "–"
            raise DaflError(
                t"--remove: run {self.id} has no added evaluation {key}. It has these: {keys}."
            )
        self.write_file(_EVALUATIONS_FILE, "".join(f"{encode_json(e)}\n" for e in kept).encode())

    def read_interface(self) -> TeacherInterface | None:
        return self.read_optional_json(_INTERFACE_FILE, TeacherInterface)

    def write_interface(self, interface: TeacherInterface, original_file: bytes | None) -> None:
        if original_file:
            self.write_model_file(ModelFile.ORIGINAL_ONNX, original_file)
        self.write_json(_INTERFACE_FILE, interface)

    @property
    def latency_setting(self) -> LatencySetting:
        return LatencySetting.from_config(self.config)

    def read_deployment(self) -> Deployment | None:
        return self.read_optional_json(_DEPLOYMENT_FILE, Deployment)

    def write_deployment(self, deployment: Deployment) -> None:
        self.write_json(_DEPLOYMENT_FILE, deployment)

    def read_frontier(self) -> Frontier:
        """Empty if the run has not searched, and has not ended."""
        return self.read_optional_json(_FRONTIER_FILE, Frontier) or Frontier()

    def write_frontier(self, frontier: Frontier) -> None:
        self.write_json(_FRONTIER_FILE, frontier)

    def get_stored_spec(self, model: str) -> CandidateSpec:
        """The precision and resolution of the `teacher` or the `student`."""
        profile, is_teacher = self.profile, model == "teacher"
        resolution = (profile.teacher if is_teacher else profile.student).resolution
        return CandidateSpec(
            model=model,
            precision="float32" if is_teacher else profile.precision,
            resolution=resolution or self.metadata.input_shape[1:],
        )

    @property
    def student_graph_file(self) -> ModelFile:
        """The ONNX file at the run's precision, which is exported and scored."""
        return GRAPH_FILES["student", self.profile.precision if self.has_started else "float32"]

    def delete_model_file(self, model_file: ModelFile) -> None:
        self.get_model_path(model_file).unlink(missing_ok=True)

    def has_model_file(self, model_file: ModelFile) -> bool:
        return os.path.isfile(self.get_model_path(model_file))

    def get_model_path(self, model_file: ModelFile) -> Path:
        """A recording may omit its bundled teacher, and graphs that each process can export."""
        path = self.directory / model_file
        if not self.is_recorded or path.exists():
            return path
        if model_file == ModelFile.TEACHER_WEIGHTS:
            return BUNDLED_TEACHERS[self.config.teacher].weights_path
        return Path(_get_temporary_directory().name, f"{self.id}.{model_file}")

    def read_model_file(self, model_file: ModelFile) -> bytes:
        with self.report_corruption(model_file):
            return self.get_model_path(model_file).read_bytes()

    def write_model_file(self, model_file: ModelFile, content: bytes) -> None:
        write_atomically(self.get_model_path(model_file), content)

    def can_export_file(self, model_file: ModelFile) -> bool:
        """A missing graph is exported on demand, unless that would execute a stored factory."""
        status = self.status
        is_exportable = (
            status.final_metrics is not None
            and not status.message
            and not self.config.uses_custom_factory
        )
        return not status.state.is_active and (self.has_model_file(model_file) or is_exportable)

    def check_has_student(self) -> None:
        """Raises DaflError unless the run has ended and has stored a student."""
        if self.status.state.is_active:
            raise DaflError(t"Run {self.id} is still active. Wait for it, or stop it.")
        if not self.has_model_file(ModelFile.STUDENT_WEIGHTS):
            raise DaflError(t"Run {self.id} ended before it had a student. Start a new run.")

    def log_exception(self, message: str) -> None:
        """Not through `logging`, whose handlers would show the traceback to an API caller."""
        with suppress(OSError), self.log_path.open("a", encoding="utf-8") as file:
            file.write(f"{message}\n{traceback.format_exc()}")

    def create_archive(self) -> bytes:
        """The directory as a zip file, which can be extracted into any store."""
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            paths = {path: path for path in self.directory.rglob("[!.]*")}
            paths |= {self.directory / name: self.get_model_path(name) for name in ModelFile}
            for name, path in sorted(paths.items()):
                if path.is_file() and not path.is_symlink():
                    archive.write(path, name.relative_to(self.directory.parent))
        return content.getvalue()

    def extract_results(self, content: bytes) -> None:
        """Fills this run from another run's archive, keeping its own config and worker."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            for file_name, member in members.items():
                if file_name not in (_CONFIG_FILE, WORKER_FILE, STATUS_FILE):
                    member.filename = file_name
                    archive.extract(member, self.directory)
            # Last, so that a reader that sees the final state finds every file.
            self.write_file(STATUS_FILE, archive.read(members[STATUS_FILE]))

    def _derive_own_evaluations(self) -> list[Evaluation]:
        """Formats 1 and 2 store a run's own scores only in its status."""
        if (metrics := self.status.final_metrics) is None or metrics.accuracy is None:
            return []
        profile = self.profile
        evaluation = Evaluation(
            accuracy=metrics.accuracy,
            teacher_accuracy=profile.teacher_accuracy or 0,
            agreement=metrics.agreement or 0,
            eval_name=profile.eval_name or "",
            eval_size=profile.eval_size or 0,
            is_own=True,
        )
        return [evaluation]

    def _read_json_lines[Record](self, file_name: str, record_type: type[Record]) -> list[Record]:
        if not self.has_file(file_name):
            return []
        with self.report_corruption(file_name):
            # Bytes after the last newline are still being written, or were truncated.
            lines = self.read_file(file_name).split(b"\n")[:-1]
            return [decode_json(line, record_type) for line in lines]

    def _append_json_line(self, file_name: str, record: object) -> None:
        with (self.directory / file_name).open("a", encoding="utf-8") as file:
            file.write(encode_json(record) + "\n")


DEMO_RUN = Run(RECORDINGS_DIRECTORY / "recorded-fast")
DEMO_NOISE_RUN = Run(RECORDINGS_DIRECTORY / "recorded-noise")
PHOTOGRAPH_RUNS = {
    name: Run(RECORDINGS_DIRECTORY / f"recorded-{name}")
    for name, teacher in BUNDLED_TEACHERS.items()
    if teacher.image_domain is ImageDomain.PHOTOGRAPHS
}
