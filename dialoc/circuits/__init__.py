"""Which heads and neurons make the model keep to a variety?"""

from dialoc.circuits.circuit import Circuit, load
from dialoc.circuits.components import Components
from dialoc.circuits.search import find

__all__ = ["Circuit", "Components", "find", "load"]
