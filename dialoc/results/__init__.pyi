from .claims import Claim as Claim, Retelling as Retelling, claim as claim, verdict as verdict
from .findings import Estimate as Estimate, Finding as Finding
from .notebook import Result as Result
from .runs import Run as Run, load_run as load_run
from .views import View as View
