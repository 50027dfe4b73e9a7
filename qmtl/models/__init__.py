"""Networks, as plain torch modules. Nothing here imports Lightning."""

from qmtl.models.classical import Classical
from qmtl.models.network import Network, Output
from qmtl.models.qpm import QPM

__all__ = ["QPM", "Classical", "Network", "Output"]
