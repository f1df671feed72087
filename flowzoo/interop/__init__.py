"""Import from, and export to, diffusers, torchcfm and ONNX."""
