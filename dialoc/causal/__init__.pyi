from .builders import (
    at_answers as at_answers,
    at_cues as at_cues,
    at_decisions as at_decisions,
    at_last_token as at_last_token,
)
from .cases import Case as Case, Cases as Cases
from .effects import Effects as Effects, patch as patch
from .gradients import attribute as attribute
from .sites import Ablation as Ablation, Site as Site, sites_of as sites_of
