"""Makes a data directory that has the base template. Usage: prepare.py DIRECTORY"""

import sys
from pathlib import Path

from harness import BASE, require_isolation
from harness.server import Server

if __name__ == "__main__":
    require_isolation()
    server = Server(Path(sys.argv[1]))
    server.start()
    try:
        server.cli("template", "import", "base", str(BASE))
    finally:
        server.close()
