from . import deployment_job as deployment_job
from . import graph_variants as graph_variants
from . import input_archive as input_archive
from . import run_artifacts as run_artifacts
from . import run_completion as run_completion
