"""Turning a result into a row's bytes and back, with errors that say what to do."""

from collections.abc import Callable
from typing import Any, Protocol

from . import plain
from .classes import Classes, UnknownClass
from .schema import Row

PLAIN = "plain data, a dataclass, a named tuple, a pydantic model, or a value of NumPy or pandas"


class Codec(Protocol):
    """Turns results into bytes or text and back, as the modules `pickle` and `json` do."""

    def dumps(self, value: Any, /) -> bytes | str: ...

    def loads(self, data: Any, /) -> Any: ...


def check_codec(codec: object) -> None:
    if codec is not None and not all(callable(getattr(codec, name, None)) for name in ("dumps", "loads")):
        raise TypeError(f"codec must have dumps and loads, as the module pickle does, not {codec!r}")


class Results:
    """Those in the journal at `path`."""

    def __init__(self, path: str, classes: Classes, codec: Codec | None) -> None:
        self._path = path
        self._classes = classes
        self._codec = codec
        self._readers: dict[str, Callable[[bytes], Any]] = {"plain": plain.reader(classes)}  # By encoding.
        if codec is not None:
            self._readers["codec-bytes"] = codec.loads
            self._readers["codec-text"] = lambda data: codec.loads(data.decode("utf-8", "surrogatepass"))

    def decode(self, row: Row) -> Any:
        if row.encoding not in self._readers:
            raise ValueError(
                f"the journal {self._path!r} has results from a codec: pass the same codec= again"
            )
        try:
            return self._readers[row.encoding](row.result)
        except UnknownClass as missing:
            raise ValueError(
                f"a result in the journal {self._path!r} needs {missing}, which the program has not "
                'imported. Import it before the stream starts, or pass if_changed="redo" if it has changed'
            ) from None
        except Exception as error:
            raise ValueError(
                f"a result in the journal {self._path!r} cannot be read back ({type(error).__name__}): "
                "use the codec= and the classes that wrote it, or move the journal away to start afresh"
            ) from error

    def encode(self, value: object, function: str) -> tuple[str, bytes]:
        """Gives the row's encoding and its result. An error names the `function` that returned the value."""
        if self._codec is None:
            try:
                return "plain", plain.dumps(value, self._classes)
            except plain.NotPlain as found:
                raise TypeError(
                    f"the journal cannot keep a result of {function!r}, as it has {found}. Either return "
                    f"{PLAIN}, or pass a codec= with dumps and loads, such as codec=pickle"
                ) from None
        refusal = f"the journal cannot keep a result of {function!r}"
        try:
            data = self._codec.dumps(value)
        except Exception as error:
            advice = "return something that it can encode, or pass another codec="
            raise TypeError(f"{refusal}, as codec.dumps raised {type(error).__name__}: {advice}") from error
        if isinstance(data, str):
            return "codec-text", data.encode("utf-8", "surrogatepass")
        if isinstance(data, bytes | bytearray | memoryview):
            return "codec-bytes", bytes(data)
        raise TypeError(f"{refusal}: codec.dumps must return bytes or text, not {type(data).__qualname__}")
