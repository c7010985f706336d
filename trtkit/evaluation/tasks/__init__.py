"""The tasks that trtkit knows, one in each file."""

from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.classify import Classify
from trtkit.evaluation.tasks.detect import Detect
from trtkit.evaluation.tasks.embed import Embed
from trtkit.evaluation.tasks.image import Image
from trtkit.evaluation.tasks.instances import Instances
from trtkit.evaluation.tasks.multilabel import Multilabel
from trtkit.evaluation.tasks.pose import Pose
from trtkit.evaluation.tasks.rank import Rank
from trtkit.evaluation.tasks.rotated import Rotated
from trtkit.evaluation.tasks.segment import Segment
from trtkit.evaluation.tasks.sequence import Tokens
from trtkit.evaluation.tasks.signal import Signal
from trtkit.evaluation.tasks.span import Span
from trtkit.evaluation.tasks.tensor import Tensor

# An output has the first that it looks like. `KINDS` of `spec/tasks.py` has the same names, for --help.
TASKS: dict[str, type[Task]] = {
    task.kind: task
    for task in (
        Pose,
        Instances,
        Rotated,
        Detect,
        Multilabel,
        Signal,
        Span,
        Classify,
        Rank,
        Tokens,
        Embed,
        Segment,
        Image,
        Tensor,
    )
}
