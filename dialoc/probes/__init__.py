"""Observational analyses: DIA-LOC's P1 to P5, and the geometry of When Alignment Hurts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
