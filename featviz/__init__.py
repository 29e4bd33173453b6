"""See what a unit of a PyTorch vision network looks for.

The names in `__init__.pyi` load on first use, so `import featviz` does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
