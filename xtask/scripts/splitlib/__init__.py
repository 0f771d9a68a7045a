"""The parts of `splits.py`."""
