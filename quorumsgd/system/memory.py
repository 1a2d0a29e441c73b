import ctypes


def return_freed_memory() -> None:
    """glibc keeps freed pages that lie between used ones. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
