"""The autograd engine. Its core is `tape/node.py`, `tape/forward.py` and `tape/backward.py`."""

import time

# A source file that changed after this moment may differ from the code that is running.
IMPORT_TIME_NS = time.time_ns()
