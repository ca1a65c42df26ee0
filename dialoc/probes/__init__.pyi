from .codelength import Codelengths as Codelengths, codelengths as codelengths, subspace_angles as subspace_angles
from .curves import Curves as Curves
from .distances import Geometry as Geometry, geometry as geometry
from .head_metrics import MetricEffects as MetricEffects
from .heads import (
    HeadEffects as HeadEffects,
    ablate_heads as ablate_heads,
    head_means as head_means,
    head_overlap as head_overlap,
    screen_heads as screen_heads,
)
from .lens import logit_lens as logit_lens
from .linear import Direction as Direction, direction as direction, linear_probe as linear_probe, transfer as transfer
from .similarity import cka as cka, cosine as cosine
from .variational import VariationalProbe as VariationalProbe, fit_variational_probe as fit_variational_probe
