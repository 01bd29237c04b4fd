from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
# Optional: tests that need its teachers or datasets skip without it.
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "format_1"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format_2")
