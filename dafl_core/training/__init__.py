"""The distillation trainer, and supervised training of the bundled teachers."""
