"""The PyTorch backend. `import torch` registers it; import this only if PyTorch's autoloading is off."""

from .._autoload import register
from ._group import ProcessGroupOxcl

__all__ = ["ProcessGroupOxcl"]

register()
