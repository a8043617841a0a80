"""ONNX export, by tracing the model's own prediction."""

from .writing import export_onnx

__all__ = ['export_onnx']
