"""Runs whose state stays on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native, compat
from .errors import InputError

if TYPE_CHECKING:
    from .session import InferenceSession

State = str | Sequence[str] | Mapping[str, str]


class Stream:
    """A series of runs in which some outputs become the next run's inputs. `InferenceSession.stream` makes one.

    A KV cache is updated in place. One session serves any number of streams, and a stream one call at a time.
    """

    def __init__(self, session: InferenceSession, stream: _native.Stream, results: list[str]) -> None:
        self._session = session
        self._stream = stream
        self._results = results

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: compat.RunOptions | None = None,
        *,
        timeout: float | None = None,
    ) -> list[Any]:
        """Runs one step, and gives the named outputs, or all that are not state. An error leaves the state as it was.

        A value for a state input is used in the first step only. Without one, the state starts as zeros, or as an empty
        KV cache.
        """
        names = output_names or self._results
        return self._session._call(
            lambda feeds, cancel, events: self._stream.run(names, feeds, cancel, timeout, events),
            input_feed,
            run_options,
        )

    @property
    def state(self) -> dict[str, _native.Value]:
        """Each state input's value for the next step. Later steps do not change these."""
        return dict(self._stream.state())

    def rewind(self, positions: int) -> None:
        """Forgets the last positions of each KV cache, without a copy."""
        if not 0 <= positions < 2**63:
            raise InputError(f"cannot rewind {positions} positions")
        self._stream.rewind(positions)

    def reset(self) -> None:
        """Makes the next step a first one."""
        self._stream.reset()

    def copy(self) -> Stream:
        """A stream that goes on from the same state by itself. The second of the two to go on copies the KV cache."""
        return Stream(self._session, self._stream.copy(), self._results)

    __copy__ = copy


def parse_ties(state: State) -> list[tuple[str, str]]:
    """Each output with the input that it becomes."""
    if isinstance(state, Mapping):
        return list(state.items())
    ties = []
    for text in [state] if isinstance(state, str) else state:
        output, _, input_name = text.partition("=")
        if not output or not input_name:
            raise InputError(f"expected OUTPUT=INPUT, not {text!r}")
        ties.append((output, input_name))
    return ties


def is_tied(output: str, ties: Sequence[tuple[str, str]]) -> bool:
    """Whether one of the ties names this output."""
    for pattern, _ in ties:
        start, star, end = pattern.partition("*")
        if output == pattern or (star and output.startswith(start) and output[len(start) :].endswith(end)):
            return True
    return False
