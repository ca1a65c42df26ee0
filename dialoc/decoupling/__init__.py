"""Online subspace decoupling (When Alignment Hurts, section 4.3), and its evaluation."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
