"""Converts an ONNX image classifier into a differentiable, prunable `nn.Module`.

The graph is specialized to one image, so that every shape is static and shape arithmetic folds
into constants. The module then applies that graph to each image of a batch.
"""
