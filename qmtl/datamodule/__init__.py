"""The LightningDataModule that joins data to encoders, and that every data set extends."""

from qmtl.datamodule.base import ConversationData

__all__ = ["ConversationData"]
