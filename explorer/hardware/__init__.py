"""GPUs, clusters, and the time of an op or a collective on them."""

from explorer.hardware.cluster import Cluster
from explorer.hardware.gpu import GPU

__all__ = ["GPU", "Cluster"]
