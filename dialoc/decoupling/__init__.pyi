from .arms import Arm as Arm
from .comparison import ArmComparison as ArmComparison, compare_arms as compare_arms
from .evaluation import Evaluation as Evaluation, evaluate as evaluate
from .penalty import Penalty as Penalty
from .recipe import Recipe as Recipe
from .tasks import Task as Task
from .training import fine_tune as fine_tune
