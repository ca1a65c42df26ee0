from .circuit import Circuit as Circuit, load as load
from .components import Components as Components
from .routes import Route as Route, route as route
from .search import find as find
