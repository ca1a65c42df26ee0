from .differing import Differences as Differences, differences as differences, feature_overlap as feature_overlap
from .feature_hooks import ablate_features as ablate_features, clamp_features as clamp_features, splice as splice
from .loading import load as load
from .reading import Readings as Readings, read_features as read_features
from .scoring import Quality as Quality, quality as quality
from .training import Recipe as Recipe, train as train
