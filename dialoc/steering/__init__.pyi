from .comparison import remedies as remedies
from .outcomes import Remedies as Remedies, load as load
from .remedy import Remedy as Remedy
from .trials import Steering as Steering, sweep as sweep
