"""The parts of jobs.py. Importing them registers the jobs."""

from . import callers, classifiers, exports, speech, text, vision

__all__ = ["callers", "classifiers", "exports", "speech", "text", "vision"]
