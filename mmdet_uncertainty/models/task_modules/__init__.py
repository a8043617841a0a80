from .corner_coder import CornerBBoxCoder

__all__ = ['CornerBBoxCoder']
