"""Samples which of the user's lines is running. It reads the stack from outside, and installs no trace function."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import sys
import threading
import warnings
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from nbgpu.frameworks import FRAMEWORKS
from nbgpu.model.records import Line, Record, Source, Stack, as_record

_ACTIVITIES = {key: activity for each in FRAMEWORKS.values() for key, activity in each.activities.items()}
_MOST_FRAMES, _MOST_STACKS, _LONGEST_LINE, _LONGEST_SOURCE = 16, 20_000, 300, 200_000


@dataclass
class Code:
    """What is being profiled."""

    text: str
    namespace: dict[str, Any] | None = None
    """The globals that mark a frame as the user's own."""
    cell: str = ""
    first_line: int = 1
    is_cell: bool = False


def code_of_block(frame: FrameType) -> Code:
    """The body of the `with` statement that is about to run in `frame`; no text where there is none to be found."""
    filename, namespace = frame.f_code.co_filename, frame.f_globals
    source = "".join(linecache.getlines(filename, namespace))
    for start, first, last in _with_statements(source):
        if start <= frame.f_lineno <= first:
            text = "\n".join(source.split("\n")[first - 1 : last])
            return Code(text, namespace, _cell_name(filename, namespace), first)
    return Code("", namespace)


@functools.lru_cache(maxsize=4)
def _with_statements(source: str) -> list[tuple[int, int, int]]:
    """The line on which each begins, and its body's first and last. Inner ones come first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has seen them when the code was compiled
            nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except (SyntaxError, ValueError):  # the file has changed since
        return []
    return [(node.lineno, node.body[0].lineno, node.end_lineno or 0) for node in reversed(nodes)]


def _cell_name(filename: str, namespace: dict[str, Any]) -> str:
    """`In[7]` for a notebook's cell, and the file's name otherwise."""
    text, history = "".join(linecache.getlines(filename)).strip(), namespace.get("_ih")
    for number in reversed(range(1, len(history))) if isinstance(history, list) else ():
        if history and history[number].strip() == text:
            return f"In[{number}]"
    return os.path.basename(filename)


class StackSampler:
    def __init__(self, code: Code) -> None:
        self._code, self._thread = code, threading.get_ident()
        self._own_lines = code.text.splitlines()
        self._names: dict[str, str] = {}
        self._cell_file: str | None = None
        self._meanings: dict[int, tuple[CodeType, str | None]] = {}
        """By id, with the code held so that its id stays its own. Code is slow to hash, and equal across modules."""
        self._ids: dict[object, int] = {}
        self._records = (
            [as_record(Source(code.cell, code.text[:_LONGEST_SOURCE], code.first_line))] if code.text else []
        )
        self._times: list[float] = []
        self._stacks: list[int] = []

    def sample(self, t: float) -> None:
        frame: FrameType | None = sys._current_frames().get(self._thread)
        own: list[tuple[str, int]] = []
        activity, inside = None, 0
        while frame:
            code = frame.f_code
            if frame.f_globals is self._code.namespace:
                own.append((code.co_filename, frame.f_lineno or 0))
                if code.co_filename == self._cell_file and code.co_name == "<module>":
                    break  # the rest is IPython, and would be most of the cost
            elif meaning := (self._meanings.get(id(code)) or self._learn(code, frame.f_globals))[1]:
                activity, inside = activity or meaning, len(own)
            frame = frame.f_back
        key = (*own[:_MOST_FRAMES], *own[_MOST_FRAMES:][-1:], activity, inside)
        if key not in self._ids and len(self._ids) < _MOST_STACKS:
            self._define(key, own, activity, inside)
        number = self._ids.get(key)
        if number is not None and self._stacks[-1:] == [number]:
            self._times[-1] = round(t, 4)
        elif number is not None:
            self._times.append(round(t, 4))
            self._stacks.append(number)

    def drain(self, final: bool) -> list[Record]:
        records, self._records = self._records, []
        if self._stacks:
            records.append({"type": "running", "t": self._times, "stacks": self._stacks})
            self._times, self._stacks = [], []
        return records

    def _learn(self, code: CodeType, namespace: dict[str, Any]) -> tuple[CodeType, str | None]:
        module = str(namespace.get("__name__"))
        self._meanings[id(code)] = code, _ACTIVITIES.get(f"{module}:{code.co_name}") or _ACTIVITIES.get(module)
        return self._meanings[id(code)]

    def _define(self, key: object, own: list[tuple[str, int]], activity: str | None, inside: int) -> None:
        if self._code.is_cell and own:
            self._cell_file = own[-1][0]  # the outermost frame is the cell itself
            self._names.setdefault(self._cell_file, self._code.cell)
        frames = [self._line(*each) for each in reversed([*own[:_MOST_FRAMES], *own[_MOST_FRAMES:][-1:]])]
        if len(frames) > 1 and frames[0].source.lstrip().startswith("%%"):
            del frames[0]
        number = self._ids[key] = len(self._ids)
        self._records.append(as_record(Stack(number, frames, activity, -1 - min(inside, max(0, len(frames) - 1)))))

    def _line(self, filename: str, number: int) -> Line:
        code = self._code
        if filename not in self._names:
            self._names[filename] = _cell_name(filename, code.namespace or {})
        cell, text = self._names[filename], linecache.getline(filename, number)
        if code.is_cell and code.text.lstrip().startswith("%%"):
            # A stacked magic runs the rest as code of its own, which it numbers from 1.
            above = next(at for at, line in enumerate(self._own_lines) if line.strip())
            if cell == code.cell:
                number = code.first_line + above
            elif filename.startswith(("<timed", "<magic")):
                cell, number = code.cell, code.first_line + above + number
        if cell == code.cell and 0 <= number - code.first_line < len(self._own_lines):
            text = self._own_lines[number - code.first_line]  # as typed, not as IPython rewrote it
        return Line(cell, number, text.rstrip()[:_LONGEST_LINE])
