"""Networks, as plain torch modules. Nothing here imports Lightning."""

from qmtl.models.cfn import CFN
from qmtl.models.classical import Classical
from qmtl.models.composite import EFNN, QMF
from qmtl.models.decision_fusion import DecisionFusion
from qmtl.models.interactive import QIN, QMN, QMSA
from qmtl.models.network import Network, Output
from qmtl.models.qmnn import QMNN
from qmtl.models.qpm import QPM
from qmtl.models.recursive import RNTN
from qmtl.models.text import BiLSTM, DMAttBiGRU, TextCNN

__all__ = [
    "CFN",
    "EFNN",
    "QIN",
    "QMF",
    "QMN",
    "QMNN",
    "QMSA",
    "QPM",
    "RNTN",
    "BiLSTM",
    "Classical",
    "DMAttBiGRU",
    "DecisionFusion",
    "Network",
    "Output",
    "TextCNN",
]
