"""The textbook diagram of an MLP, with a circle per unit and a line per weight.

`network.py` describes a network as plain arrays, and `render.py` draws that description. The
other modules extract it from a graph or a module, and step through it.
"""
