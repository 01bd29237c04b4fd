"""Finds the column and the numbering that give the true classes of a table of predictions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum

from dafl_core.data.labels import normalize_name
from dafl_core.data.table_cells import is_number, parse_number
from dafl_core.errors import DaflError

type NumberedCell = tuple[int, str]  # line number, cell

_NOUN = r"(labels?|class(es)?|category|targets?|라벨|레이블|클래스)(id|idx|index|name)?"
_TRUE = r"(true|truth|groundtruth|gt|actual|gold|expected|정답|실제값?)"
_PREDICTED = r"(pred|preds|predicted|predictions?|hat|argmax|top1|output|guess|예측값?)"


class HeadingKind(IntEnum):
    """What a heading says of its column, from the strongest claim to hold the true classes."""

    TRUE = 0  # `true_label`
    LABEL = 1  # `label` or `class`, which programs also use for their prediction
    OTHER = 2
    PREDICTED = 3  # `y_pred`


_HEADING_PATTERNS = {
    HeadingKind.TRUE: re.compile(f"(y|{_NOUN})?{_TRUE}(y|{_NOUN})?"),
    HeadingKind.LABEL: re.compile(f"(target)?{_NOUN}"),
    HeadingKind.PREDICTED: re.compile(f"(y|{_NOUN})?{_PREDICTED}(y|{_NOUN})?"),
}


class Numbering(StrEnum):
    NAMES = "names"  # the column has no numbers
    HEADINGS = "headings"  # 1 is the class with the heading `1` or `class1`
    FROM_ZERO = "from_zero"
    FROM_ONE = "from_one"


@dataclass(frozen=True)
class LabelInterpretation:
    heading: str
    numbering: Numbering
    class_indices: tuple[int, ...]  # of each row
    example: tuple[str, str]  # a cell, and the heading of its class


@dataclass(frozen=True)
class LabelOptions:
    """Every valid interpretation of a table's labels."""

    interpretations: tuple[LabelInterpretation, ...]
    default: LabelInterpretation | None  # None if the table is ambiguous

    def get_default(self) -> LabelInterpretation:
        if self.default:
            return self.default
        if len({item.heading for item in self.interpretations}) == 1 < len(self.interpretations):
            raise DaflError(
                t"Are the classes in the column {self.interpretations[0].heading} numbered from 0 "
                t"or from 1? Its values fit both. Choose the numbering, or write class names."
            )
        headings = ", ".join(dict.fromkeys(item.heading for item in self.interpretations))
        raise DaflError(
            t"Which column holds the true classes? Candidates: {headings}. Choose one, or name it "
            t"`true_label`."
        )


def classify_heading(heading: str) -> HeadingKind:
    key = re.sub(r"[\W_]", "", normalize_name(heading))
    kinds = (kind for kind, pattern in _HEADING_PATTERNS.items() if pattern.fullmatch(key))
    return next(kinds, HeadingKind.OTHER)


def index_class_names(classes: Sequence[str]) -> dict[str, int]:
    """Each name, and where they are unique, its case-folded form and that without a prefix."""
    indices: dict[str, int] = {}
    # A prefix that ends in a separator, such as `prob_`, is not part of the class name.
    unprefixed = [re.sub(r"^[^\W_]+[\W_]+", "", name).strip("()[]") for name in classes]
    for names in (
        list(map(normalize_name, unprefixed)),
        list(map(normalize_name, classes)),
        classes,
    ):
        counts = Counter(names)
        indices |= {name: index for index, name in enumerate(names) if counts[name] == 1}
    return indices


def find_class_index(name: str, indices: Mapping[str, int]) -> int | None:
    return indices.get(name, indices.get(normalize_name(name)))


def find_label_options(
    columns: Mapping[str, Sequence[NumberedCell]],
    classes: Sequence[str],
    predicted_indices: tuple[int, ...],
) -> LabelOptions | None:
    """`columns` are those that are not classes, by heading. None if none holds labels."""
    kinds = {heading: classify_heading(heading) for heading in columns}
    headings = sorted(
        (heading for heading in columns if kinds[heading] != HeadingKind.PREDICTED),
        key=kinds.__getitem__,
    )
    by_heading: dict[str, list[LabelInterpretation]] = {}
    errors: dict[str, DaflError] = {}
    for heading in headings:
        try:
            by_heading[heading] = _interpret_column(heading, columns[heading], classes)
        except DaflError as error:
            errors[heading] = error
    best_kind = min(map(kinds.__getitem__, headings), default=HeadingKind.OTHER)
    best_headings = [heading for heading in headings if kinds[heading] == best_kind]
    # A typing error in `true_label` must not hand its role to another column.
    if best_kind != HeadingKind.OTHER and all(heading in errors for heading in best_headings):
        raise errors[best_headings[0]]
    interpretations = tuple(item for items in by_heading.values() for item in items)
    if not interpretations:
        return None
    if best_kind == HeadingKind.OTHER or any(heading in errors for heading in best_headings):
        return LabelOptions(interpretations, None)

    default = _select_consistent([by_heading[heading] for heading in best_headings])
    # A `label` that repeats every prediction may be the model's answer, not the truth.
    if default and best_kind == HeadingKind.LABEL and default.class_indices == predicted_indices:
        default = _select_consistent(list(by_heading.values()))
    return LabelOptions(interpretations, default)


def _select_consistent(columns: list[list[LabelInterpretation]]) -> LabelInterpretation | None:
    """The only labeling that every column supports. Numbered headings decide the numbering."""
    plausible = [
        items[:1] if items[0].numbering == Numbering.HEADINGS else items for items in columns
    ]
    shared = set.intersection(*({item.class_indices for item in items} for items in plausible))
    if len(shared) != 1:
        return None
    # Two ambiguous columns can agree by chance, one read from 0 and the other from 1.
    if all(len(items) > 1 for items in plausible):
        return None
    return next(item for item in plausible[0] if item.class_indices in shared)


def _interpret_column(
    heading: str, cells: Sequence[NumberedCell], classes: Sequence[str]
) -> list[LabelInterpretation]:
    """One interpretation for each distinct labeling. Raises if no numbering fits every cell."""
    name_indices = index_class_names(classes)
    numbers = {cell: parse_number(cell) for _, cell in cells}
    numberings: dict[Numbering, dict[float, int]] = {Numbering.NAMES: {}}
    if any(number is not None for number in numbers.values()):
        numberings = {
            Numbering.HEADINGS: _index_heading_numbers(classes),
            Numbering.FROM_ZERO: {index: index for index in range(len(classes))},
            Numbering.FROM_ONE: {index + 1: index for index in range(len(classes))},
        }
    example_cell = next((cell for cell in numbers if numbers[cell] is not None), cells[0][1])
    interpretations: dict[tuple[int, ...], LabelInterpretation] = {}
    invalid_cells: list[list[NumberedCell]] = []
    for numbering, number_indices in numberings.items():
        matches = {
            cell: find_class_index(cell, name_indices)
            if number is None
            else number_indices.get(number)
            for cell, number in numbers.items()
        }
        indices = {cell: index for cell, index in matches.items() if index is not None}
        if len(indices) < len(matches):
            if number_indices or numbering == Numbering.NAMES:
                invalid_cells.append([item for item in cells if item[1] not in indices])
            continue
        class_indices = tuple(indices[cell] for _, cell in cells)
        example = example_cell, classes[indices[example_cell]]
        interpretations.setdefault(
            class_indices, LabelInterpretation(heading, numbering, class_indices, example)
        )
    if not interpretations:
        line, cell = min(invalid_cells, key=len)[0]
        raise DaflError(
            t"Line {line} of the table has the label {cell[:40]!r} in the column {heading}. Use "
            t"the classes' headings, or number all labels from 0 to {len(classes) - 1}."
        )
    return list(interpretations.values())


def _index_heading_numbers(classes: Sequence[str]) -> dict[float, int]:
    """The numbers of headings such as `class1` to `class3`, or of those that are numbers."""
    parts = [re.fullmatch(r"(.*?)(\d+)(\D*)", normalize_name(name)) for name in classes]
    affixes = {match and (match[1], match[3]) for match in parts}
    has_pattern = len(affixes) == 1 and not all(map(is_number, classes))
    numbers = [
        parse_number(match[2] if match and has_pattern else name)
        for match, name in zip(parts, classes, strict=True)
    ]
    return {number: index for index, number in enumerate(numbers) if number is not None}
