"""Records a function as a graph of primitives. Nothing here needs LLVM."""
