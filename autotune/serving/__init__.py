"""A registered model, taken to where it works: a folder, Triton, a file of rows, or HTTP."""
