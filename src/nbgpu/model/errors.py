"""The errors that nbgpu raises on purpose."""


class NbgpuError(ValueError):
    """A bad argument or an unreadable file. The message names the cause."""


def first_line(error: BaseException) -> str:
    """An exception as one line, for a finding or a reason."""
    try:
        message = str(error)
    except Exception:  # a user's exception with a broken __str__
        message = ""
    return f"{type(error).__name__}: {message.strip()}".strip().splitlines()[0].removesuffix(":")
