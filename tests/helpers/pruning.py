from dafl_core.compression.structured_pruning import plan_pruning


def prune_channels(teacher, ratio, images=None):
    plan = plan_pruning(teacher, ratio)
    return plan.create_student() if images is None else plan.create_calibrated_student(images)
