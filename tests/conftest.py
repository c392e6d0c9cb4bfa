"""Settings that have to be made before NumPy and matplotlib load."""

import os
import signal

# The tests run in several processes at once, so more threads would only queue for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TINYGRAD_ML_CACHE_DIR"] = ""  # the tests leave nothing in the user's cache
os.environ["MPLBACKEND"] = "Agg"
# A background job inherits an ignored SIGINT, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
