"""The kept tensor: a torch tensor whose values stay compressed. Read its modules in this order.

storage      The values that a tensor and its views share, and what happens when something writes to them
view         A shape, strides and an offset over a storage
dispatch     The general rule that serves every torch operator. It is always right, and often slow
probes       Experiments that show when a quicker product has torch's bits
binding      Chooses a matrix product once for each kind of input
products, lookups, conversions, joins
             Shortcuts past the general rule. Each may return NotImplemented, which leaves the call to that rule.
             `joins` also has that of `clone`, through which `contiguous()` comes
linear       `F.linear`, caught before torch takes it apart
compiling    torch.compile
subclass     `CompressedTensor`, with the methods that bypass torch's dispatcher
pickling     Pickles, for files and for other processes

Importing any part of the package registers all its operators, and its pickling.
"""

from ptwm_hf.tensor import compiling, conversions, joins, linear, lookups, pickling, products

__all__ = ["compiling", "conversions", "joins", "linear", "lookups", "pickling", "products"]
