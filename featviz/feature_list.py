"""The folders of `features/` that have a task. Nothing else outside that folder names them.

The first is the default task.
"""

FEATURES = [
    "render",
    "gradients",
    "exemplars",
    "circuits",
    "describe",
    "compare",
    "atlas",
    "concepts",
    "triggers",
    "tuning",
    "audit",
]
