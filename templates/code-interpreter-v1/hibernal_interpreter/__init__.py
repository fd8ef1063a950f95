"""The service that the E2B code interpreter SDKs call: HTTP in front of Jupyter kernels."""
