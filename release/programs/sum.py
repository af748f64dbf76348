"""A program that uses the installed package, with nothing else installed."""

import os
from array import array

import oxcl

with oxcl.Communicator() as comm:
    comm.all_reduce(values := array("f", [comm.rank + 1] * 1000))
    os.write(1, f"sum {values[-1]:g}\n".encode())
