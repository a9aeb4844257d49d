"""What `anyshape.quantize` does to a program: `products` codes both operands of a layer, and `weights` only one."""
