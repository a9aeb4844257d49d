"""The kinds of node, one file a family. Each is a decomposition into the compiler's primitives."""
