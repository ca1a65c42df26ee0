from .chat import LocalChat as LocalChat
from .hooked import HookedModel as HookedModel
from .loading import load_model as load_model
