"""The stages that spend a budget, and supervised training of the bundled teachers."""
