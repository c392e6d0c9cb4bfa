"""The recorded graph. Read `node.py`, `forward.py` and `backward.py`, in that order."""
