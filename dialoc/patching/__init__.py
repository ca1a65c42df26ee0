"""Activation patching: where does a model commit to one side of a contrast?"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
