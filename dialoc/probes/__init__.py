"""Observational analyses: DIA-LOC's P1 to P5, and the geometry of When Alignment Hurts."""

from dialoc.direction import Direction
from dialoc.probes.codelength import Codelengths, codelengths, subspace_angles
from dialoc.probes.curves import Curves
from dialoc.probes.distances import Geometry, geometry
from dialoc.probes.head_metrics import MetricEffects
from dialoc.probes.heads import HeadEffects, ablate_heads, head_means, head_overlap, screen_heads
from dialoc.probes.lens import logit_lens
from dialoc.probes.linear import direction, linear_probe, transfer
from dialoc.probes.similarity import cka, cosine
from dialoc.probes.variational import VariationalProbe, fit_variational_probe

__all__ = [
    "Codelengths",
    "Curves",
    "Direction",
    "Geometry",
    "HeadEffects",
    "MetricEffects",
    "VariationalProbe",
    "ablate_heads",
    "cka",
    "codelengths",
    "cosine",
    "direction",
    "fit_variational_probe",
    "geometry",
    "head_means",
    "head_overlap",
    "linear_probe",
    "logit_lens",
    "screen_heads",
    "subspace_angles",
    "transfer",
]
