"""What runs inside the kernel processes.

They are ordinary Jupyter kernels that also read two keys of an execute request's metadata:
`sandbox_env` has variables to set for good, and `cell_env` has variables for that cell alone.
"""
