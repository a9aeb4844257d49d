"""How a program's ports show its state. `place_state` writes them, and a compiled model reads them.

The inputs are the caller's, then `LENGTH`, and then the state's tensors. The outputs are the caller's, and then the
tensors' next values. Where tensors grow in place, their axis is as long as their capacity, `LENGTH` has the dims
`[0, length]`, and the guard `ROOM` says that the length after the step is at most the capacity.
"""

LENGTH = "state:length"  # it is empty, so the host gives the length by its dims and nothing is read back
ROOM = "the state's capacity"


def next_value(name: str) -> str:
    """The output that an input of the state takes in the next step."""
    return f"state:{name}"
