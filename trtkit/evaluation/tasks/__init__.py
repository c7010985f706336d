"""The tasks that trtkit knows, one in each file."""

from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.classify import Classify
from trtkit.evaluation.tasks.detect import Detect

# An output has the first that fits it.
TASKS: tuple[Task, ...] = (Classify(), Detect())
