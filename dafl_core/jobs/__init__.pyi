from . import deployment_job as deployment_job
from . import evaluation_job as evaluation_job
from . import export_formats as export_formats
from . import export_job as export_job
from . import input_archive as input_archive
