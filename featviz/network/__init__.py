"""Any `nn.Module`, read by layer name and left as it was found."""

from featviz.network.layer import Layer
from featviz.network.naming.catalog import Layers
from featviz.network.network import Network, check_network

__all__ = ["Layer", "Layers", "Network", "check_network"]
