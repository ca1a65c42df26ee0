from . import activations as activations, contrasts as contrasts, models as models
from .activations import capture as capture
from .contrasts import (
    Contrast as Contrast,
    Corpus as Corpus,
    Pair as Pair,
    load_contrast as load_contrast,
    load_corpus as load_corpus,
)
from .errors import DialocError as DialocError
from .models import HookedModel as HookedModel, load_model as load_model
