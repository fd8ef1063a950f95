"""Runs a kernel class on the connection file that the command line names."""

import sys

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel
from traitlets.config import Config


def launch(kernel: type[Kernel]) -> None:
    config = Config(
        {
            "IPKernelApp": {"connection_file": sys.argv.pop(), "kernel_class": kernel, "log_level": "ERROR"},
            # Otherwise all kernels share one SQLite file, and each cell writes to the disk.
            "HistoryManager": {"enabled": False},
            "InteractiveShell": {"colors": "nocolor"},
        }
    )
    IPKernelApp.launch_instance(argv=[], config=config)
