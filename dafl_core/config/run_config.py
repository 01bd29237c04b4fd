"""RunConfig: the one dataclass behind the flags, the dashboard's widgets and the stored config."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from dafl_core.config import limits
from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.choices import PRECISIONS, RUNTIMES, TEACHER_STUDENT
from dafl_core.config.options import (
    Option,
    define_option,
    format_flag,
    format_value,
    parse_floats,
    parse_integers,
    parse_names,
)
from dafl_core.config.recipes import (
    ABLATION_OVERRIDES,
    REAL_DATA_RECIPES,
    RECIPES,
    Recipe,
    override_recipe,
)
from dafl_core.config.specs import (
    ModelKind,
    is_factory,
    is_local_path,
    parse_architecture_spec,
    parse_teacher_spec,
)
from dafl_core.errors import DaflError

DEFAULT_SECONDS = 10.0
DEVICE_NAMES = ("auto", "cpu", "cuda", "mps")
MAX_SEED = 2**32 - 1
_MAX_SECONDS = 30 * 24 * 3600
QUANTIZATION_STEPS = 100  # of the generator, as no student is trained
# They choose or train a student, and so do not apply to `dafl quantize`.
STUDENT_FIELDS = (
    *("student", "speedup", "max_drop", "precision", "init", "recipe", "without", "data"),
    *("temperature", "match", "paper_images"),
)
_FIXED_WHEN_RESUMED = (
    "teacher",
    "entry",
    "output",
    "task",
    "input_shape",
    "mean",
    "std",
    "pixel_range",
    "channel_order",
    "speedup",
    "max_drop",
)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The field names are released: each is a flag, an API keyword and a stored key."""

    teacher: str = define_option(
        "mnist",
        f"{', '.join(BUNDLED_TEACHERS)}, a weights or ONNX file, timm:NAME, "
        "hf:NAME or its directory",
        metavar="NAME|FILE",
    )
    arch: str | None = define_option(
        None,
        "the teacher's architecture, if it cannot be detected from the weights",
        metavar="NAME|FILE.py:FACTORY",
    )
    entry: str | None = define_option(
        None,
        "which weights of a checkpoint that holds several, such as state_dict_ema",
        metavar="KEY",
    )
    output: str | None = define_option(
        None, "which of the teacher's several outputs holds the class scores", metavar="INDEX|KEY"
    )
    task: str | None = define_option(
        None,
        "multi-label gives each class its own sigmoid (default: if the teacher ends in one)",
        choices=("multi-label",),
    )
    input_shape: tuple[int, ...] | None = define_option(
        None,
        "the teacher's input shape",
        parse=parse_integers,
        expected="C,H,W such as 3,224,224",
        metavar="C,H,W",
    )
    mean: tuple[float, ...] | None = define_option(
        None,
        "subtracted from pixels in the range 0 to 1",
        parse=parse_floats,
        expected="numbers such as 0.485,0.456,0.406",
        metavar="M[,M,M]",
    )
    std: tuple[float, ...] | None = define_option(
        None,
        "divides the pixels after --mean is subtracted",
        parse=parse_floats,
        expected="numbers such as 0.229,0.224,0.225",
        metavar="S[,S,S]",
    )
    pixel_range: int | None = define_option(
        None,
        "255 if --mean and --std apply to pixels from 0 to 255 (default: 1)",
        parse=int,
        expected="1 or 255",
        choices=("1", "255"),
    )
    channel_order: str | None = define_option(
        None, "the order of the teacher's channels, and of --mean and --std", choices=("rgb", "bgr")
    )
    resize: tuple[int, ...] | None = define_option(
        None,
        "the size of an image's shorter side, or its height and width, before the crop",
        parse=parse_integers,
        expected="a size such as 256, or H,W",
        metavar="S|H,W",
    )
    crop: str | None = define_option(
        None, "none stretches each image to the input's size", choices=("center", "none")
    )
    interpolation: str | None = define_option(
        None,
        "the filter for resizing",
        choices=("nearest", "bilinear", "bicubic", "lanczos", "box"),
    )
    classes: str | None = define_option(
        None,
        "class names in the teacher's order: a comma list, a file with one on each line, "
        "or `alphabetical` for ImageFolder's order of numbers",
        metavar="A,B,…|FILE",
    )
    features: str | None = define_option(
        None, "the layer whose output the activation loss maximizes", metavar="LAYER"
    )
    student: str = define_option(
        "half",
        "half, a width ratio such as 0.25, an architecture, or the unchanged teacher",
        metavar="half|RATIO|NAME|FILE.py:FACTORY|teacher",
    )
    speedup: float | None = define_option(
        None,
        "instead of --student: how many times as fast as the teacher it must be in ONNX Runtime",
        parse=float,
        minimum=1,
        maximum=1000,
        metavar="X",
    )
    max_drop: float | None = define_option(
        None,
        "instead of --student: the fastest one that loses at most this many points of accuracy. "
        "Half of any --eval images select it",
        parse=float,
        minimum=0,
        maximum=100,
        metavar="POINTS",
    )
    precision: str | None = define_option(
        None,
        "of the student's ONNX file (default: float32, or as --speedup or --max-drop chooses)",
        choices=PRECISIONS,
    )
    runtime: str = define_option(
        "onnxruntime", "the runtime whose int8 form and operators the file has", choices=RUNTIMES
    )
    latency_batch: int = define_option(
        1,
        "the batch size at which latency is measured",
        parse=int,
        expected="an integer",
        minimum=1,
        maximum=limits.MAX_LATENCY_BATCH_SIZE,
    )
    latency_threads: int = define_option(
        1,
        "the thread count at which latency is measured",
        parse=int,
        expected="an integer",
        minimum=1,
        maximum=limits.MAX_LATENCY_THREAD_COUNT,
    )
    init: str | None = define_option(
        None,
        "the student's initial weights (default: the recipe's)",
        choices=("inherit", "scratch"),
    )
    recipe: str = define_option("fast", "the source of training images", choices=tuple(RECIPES))
    alpha: float = define_option(
        0.1, "α, the weight of the activation loss", parse=float, minimum=0
    )
    beta: float = define_option(5.0, "β, the weight of the entropy loss", parse=float, minimum=0)
    onehot: float = define_option(1.0, "the weight of the one-hot loss", parse=float, minimum=0)
    temperature: float | None = define_option(
        None,
        "the distillation temperature (default: the recipe's)",
        parse=float,
        minimum=0.01,
        maximum=1000,
    )
    match: str | None = define_option(
        None,
        "what the student matches besides the logits: blocks of equal shape, hidden features of "
        "any width, or FSP matrices (default: the recipe's)",
        choices=("logits", "blocks", "features", "fsp"),
    )
    without: tuple[str, ...] | None = define_option(
        None,
        f"components to remove from `fast`: {', '.join(ABLATION_OVERRIDES)}",
        parse=parse_names,
        metavar="NAME[,NAME]",
        choices=tuple(ABLATION_OVERRIDES),
    )
    paper_images: str = define_option(
        "reuse",
        "under `paper`: reuse the generator's batch as the authors' code does, "
        "or sample fresh images as their algorithm does",
        choices=("reuse", "fresh"),
    )
    seconds: float | None = define_option(
        None,
        f"the training budget in seconds (default: {DEFAULT_SECONDS:g} for a bundled grey teacher, "
        "else sized from a measured step)",
        parse=float,
        minimum=0.1,
        maximum=_MAX_SECONDS,
    )
    steps: int | None = define_option(
        None,
        "the budget in student steps; reproducible with --seed",
        parse=int,
        expected="an integer",
        minimum=1,
    )
    seed: int = define_option(
        0, "the random seed", parse=int, expected="an integer", minimum=0, maximum=MAX_SEED
    )
    eval: str | None = define_option(
        None,
        "labelled images, used only to report accuracy "
        "(default: a bundled teacher's sample or downloaded test set)",
        metavar="PATH|none",
    )
    data: str | None = define_option(
        None, "the training images for `proxy`, `real` and `labels`", metavar="PATH"
    )
    device: str = define_option("auto", "the training device", choices=DEVICE_NAMES)
    name: str = define_option("", "a label for the run", metavar="TEXT")
    # The nn.Module that a `module:…` teacher stands for. It is not an option, and is never stored.
    teacher_module: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            option.validate(name, getattr(self, name))
        if self.seconds is not None and self.steps is not None:
            raise DaflError("--seconds and --steps are mutually exclusive. Give one of them.")
        if self.without and self.recipe != "fast":
            raise DaflError(t"--without requires --recipe fast; got --recipe {self.recipe}.")
        recipe = self.requested_recipe
        if recipe.source.requires_labels and recipe.trainer.match != "logits":
            raise DaflError(t"--match {self.match}: --recipe labels does not use the teacher.")
        if recipe.source.requires_images != (self.data is not None):
            names = ", ".join(name for name, r in RECIPES.items() if r.source.requires_images)
            raise DaflError(
                t"--data PATH is required by the recipes {names}, and accepted by no other; "
                t"got --recipe {self.recipe}."
            )
        self._validate_search()
        self._validate_input()

    def _validate_search(self) -> None:
        choices = (self.student != RunConfig.student, self.speedup, self.max_drop is not None)
        if sum(map(bool, choices)) > 1:
            raise DaflError(
                "--student, --speedup and --max-drop each choose the student. Give one of them.",
                field="student",
            )
        if self.searches_student and self.requested_recipe.trainer.init != "inherit":
            raise DaflError(
                "--speedup and --max-drop start from the teacher's weights. "
                "Use --recipe fast, or --init inherit."
            )
        if self.keeps_teacher and (self.recipe != "fast" or self.without or self.init == "scratch"):
            raise DaflError(
                "--student teacher is not trained, so it takes no --recipe, --without or --init."
            )

    def _validate_input(self) -> None:
        if (shape := self.input_shape) is not None and not (
            len(shape) == 3
            and shape[0] in (1, 3, 4)
            and all(4 <= side <= limits.MAX_INPUT_SIDE for side in shape[1:])
        ):
            raise DaflError(
                t"--input-shape: expected C,H,W with 1, 3 or 4 channels and sides from 4 to "
                t"{limits.MAX_INPUT_SIDE}, such as 3,32,32; got {format_value(shape)}."
            )
        pixel_range = self.pixel_range or 1
        for name, is_zero_valid in (("mean", True), ("std", False)):
            values = getattr(self, name) or ()
            if not all(0 <= value <= pixel_range and (value or is_zero_valid) for value in values):
                raise DaflError(
                    t"{format_flag(name)}: expected values for pixels from 0 to {pixel_range}, "
                    t"and a standard deviation above 0; got {format_value(values)}. For pixels "
                    t"from 0 to 255, set --pixel-range to 255."
                )
        if self.resize and not (
            len(self.resize) <= 2
            and all(0 < side <= 4 * limits.MAX_INPUT_SIDE for side in self.resize)
        ):
            raise DaflError(
                t"--resize: expected a size such as 256, or H,W; got {format_value(self.resize)}."
            )

    @property
    def requested_recipe(self) -> Recipe:
        """The named recipe with `recipe_overrides`. `resolve_recipe` adapts it to the teacher."""
        return override_recipe(RECIPES[self.recipe], self.recipe_overrides)

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        """The recipe's fields that this config sets."""
        values: dict[str, Any] = {"reuse_batch": self.paper_images == "reuse"}
        for name in self.without or ():
            values |= ABLATION_OVERRIDES[name]
        options = {"init": self.init, "match": self.match, "temperature": self.temperature}
        return values | {name: value for name, value in options.items() if value}

    @property
    def trains_on_real_data(self) -> bool:
        return self.recipe in REAL_DATA_RECIPES

    @property
    def searches_student(self) -> bool:
        return self.speedup is not None or self.max_drop is not None

    @property
    def keeps_teacher(self) -> bool:
        return self.student == TEACHER_STUDENT

    @property
    def has_bundled_input(self) -> bool:
        """Whether the teacher's normalization is known to be right."""
        is_stated = self.mean or self.std or self.pixel_range or self.channel_order
        return self.teacher in BUNDLED_TEACHERS and not is_stated

    @property
    def has_onnx_teacher(self) -> bool:
        return self.teacher.lower().endswith(".onnx")

    @property
    def selects_on_real_data(self) -> bool:
        return self.max_drop is not None and self.eval_dataset is not None

    @property
    def generator_loss_weights(self) -> dict[str, float]:
        return {"onehot": self.onehot, "activation": self.alpha, "entropy": self.beta}

    @property
    def budget_seconds(self) -> float | None:
        return None if self.steps else self.seconds or DEFAULT_SECONDS

    @property
    def eval_dataset(self) -> str | None:
        """--eval, or a bundled sample. `resolve_eval_dataset` also considers downloads."""
        if self.eval is None and self.teacher in BUNDLED_TEACHERS:
            return BUNDLED_TEACHERS[self.teacher].sample_name
        return None if self.eval == "none" else self.eval

    @property
    def uses_custom_factory(self) -> bool:
        return is_factory(self.arch) or is_factory(self.student) or self._has_module_teacher

    @property
    def _has_module_teacher(self) -> bool:
        return parse_teacher_spec(self.teacher).kind == ModelKind.MODULE

    def get_paths(self) -> dict[str, Path]:
        """The user's files and directories, by field name."""
        paths = {
            name: Path(value)
            for name in ("teacher", "eval", "data", "classes")
            if (value := getattr(self, name)) and is_local_path(value, name)
        }
        for name in ("arch", "student"):
            if source_file := parse_architecture_spec(getattr(self, name) or "").path:
                paths[name] = source_file
        return paths

    def with_paths(self, paths: dict[str, Path]) -> Self:
        values: dict[str, Any] = {name: str(path) for name, path in paths.items()}
        for name in values.keys() & {"arch", "student"}:
            values[name] += ":" + parse_architecture_spec(getattr(self, name)).name
        return replace(self, **values)

    def with_absolute_paths(self) -> Self:
        """A config that is independent of the working directory."""
        return self.with_paths({name: path.resolve() for name, path in self.get_paths().items()})

    def to_cli_arguments(self) -> list[str]:
        """The non-default fields as `--flag=value`, so that no value is parsed as a flag."""
        return [
            f"{format_flag(name)}={format_value(value)}"
            for name, value in self.to_mapping().items()
            if value != getattr(RunConfig, name)
        ]

    def to_mapping(self) -> dict[str, Any]:
        """The value of each option."""
        return {name: getattr(self, name) for name in OPTIONS}

    def with_resume_overrides(self, overrides: dict[str, Any]) -> Self:
        """The config of a run that continues the stored run that has this config."""
        values = self.to_mapping()
        for name in ("arch", "student"):
            # A stored run is untrusted input, so a factory must be named again by the caller.
            if is_factory(values[name]) and not overrides.get(name):
                argument = f"{format_flag(name)} FILE.py:FACTORY"
                raise DaflError(
                    t"The run was made with your own code, which a stored run never executes. "
                    t"Name it again: `{argument}`, or `{name}=` in Python."
                )
        if self._has_module_teacher and "teacher_module" not in overrides:
            raise DaflError("The run's teacher was a live module. Pass it again as `teacher=`.")
        if "seconds" in overrides or "steps" in overrides:
            values |= {"seconds": None, "steps": None}
        if overrides.get("recipe", self.recipe) != self.recipe:
            values |= {"without": None, "data": None}
        if not self._has_module_teacher:  # A stored teacher has the class names.
            values["classes"] = None
        # The same seed would generate the same images again.
        next_seed = (self.seed + 1) % (MAX_SEED + 1)
        init = self.init if self.searches_student else None
        config = self.from_mapping(values | {"seed": next_seed, "init": init} | overrides)
        # A factory's file may have moved; the stored weights are still checked against it.
        for name in _FIXED_WHEN_RESUMED + ("student",) * (not is_factory(self.student)):
            if getattr(config, name) != values[name]:
                raise DaflError(
                    t"{format_flag(name)} cannot change when a run continues. Start a new run."
                )
        return config

    @classmethod
    def for_quantization(cls, values: dict[str, Any]) -> Self:
        """The run of `dafl quantize`, whose whole budget generates calibration images."""
        if names := [name for name in STUDENT_FIELDS if values.get(name) is not None]:
            raise DaflError(
                t"{format_flag(names[0])}: `dafl quantize` changes only the teacher's precision. "
                t"Use `dafl distill`."
            )
        values = values | {"student": TEACHER_STUDENT, "precision": "int8"}
        if values.get("seconds") is None and values.get("steps") is None:
            values["steps"] = QUANTIZATION_STEPS
        return cls.from_mapping(values)

    @classmethod
    def from_mapping(cls, values: dict[str, Any]) -> Self:
        """From flags, JSON or keyword arguments; sequences may be lists and paths may be `Path`."""
        values = dict(values)
        teacher_module = values.pop("teacher_module", None)
        if unknown_names := values.keys() - OPTIONS.keys():
            raise DaflError(t"Unknown setting {min(unknown_names)}. Use: {', '.join(OPTIONS)}.")
        options = {name: OPTIONS[name].convert(name, value) for name, value in values.items()}
        return cls(**options, teacher_module=teacher_module)


OPTIONS: dict[str, Option] = {
    item.name: item.metadata["option"] for item in fields(RunConfig) if item.metadata
}
