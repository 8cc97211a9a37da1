"""Hugging Face and timm models, and their ONNX exports, with what their folders say of them."""
