from .trials import Steering as Steering, sweep as sweep
