"""What `anyshape.quantize` does to a program: `products` for int8, and `weights` for int4 and fp8."""
