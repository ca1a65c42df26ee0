from .changes import GapChange as GapChange
from .crossing import Confusion as Confusion, confusion as confusion
from .gaps import Gap as Gap, gap as gap
from .tasks import Answers as Answers, task as task
from .writing import Replies as Replies, replies as replies
