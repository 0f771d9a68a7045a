"""The parts of cases.py."""
