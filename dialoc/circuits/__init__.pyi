from .circuit import Circuit as Circuit, load as load
from .components import Components as Components
from .search import find as find
