import sys

# The working directory is the user's, where a file may have the name of a standard module.
if not sys.flags.safe_path:
    del sys.path[0]

from .service import main

main()
