"""`FlexDeMo`: when replicas exchange, the exchange itself, and the update that follows."""

from .flexdemo import FlexDeMo

__all__ = ["FlexDeMo"]
