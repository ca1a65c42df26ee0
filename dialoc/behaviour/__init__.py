"""Does the model know the variety, and what does the variety cost its users?"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
