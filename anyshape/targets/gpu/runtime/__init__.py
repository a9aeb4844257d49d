"""Running a GPU build. Nothing here imports the kernels or their code generator."""
